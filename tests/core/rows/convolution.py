from gradir import nn
from tests.support.table import Row

IMAGES = ("n", "h", "w", 4)

ROWS = [
    Row("conv2d", lambda x, w: nn.conv2d(x, w, 1, "SAME"), IMAGES, (3, 2, 4, 5)),
    Row("conv2d strided", lambda x, w: nn.conv2d(x, w, 2, "SAME"), IMAGES, (3, 2, 4, 5)),
    Row("conv2d grouped", lambda x, w: nn.conv2d(x, w, (2, 1), "VALID"), IMAGES, (3, 2, 2, 6)),
    Row("atrous_conv2d", lambda x, w: nn.atrous_conv2d(x, w, 2, "SAME"), IMAGES, (3, 2, 4, 5)),
    Row("space_to_batch", lambda x: nn.space_to_batch(x, [2, 3], [[1, 0], [0, 2]]), ("n", 5, 4, 2)),
    Row(
        "batch_to_space",
        lambda x: nn.batch_to_space(x, [2, 3], [[1, 0], [0, 2]]),
        (12, "h", "w", 2),
    ),
]
