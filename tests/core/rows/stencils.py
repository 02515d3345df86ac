from gradir.ops.stencils import WindowArgMax, WindowMax, WindowScatter, WindowSum, WindowTake
from gradir.ops.window import Window
from tests.support.table import Row

IMAGES = ("n", "h", "w", 3)
WINDOW = Window((1, 3, 2, 1), (1, 2, 1, 1), (1, 1, 1, 1), ((0, 0), (1, 1), (0, 1), (0, 0)))


def scatter_to_maxima(x):
    return WindowScatter(WINDOW, x.shape)(WindowSum(WINDOW)(x), WindowArgMax(WINDOW)(x))


ROWS = [
    Row("window max", WindowMax(WINDOW), IMAGES),
    Row("window take", lambda x, y: WindowTake(WINDOW)(x, WindowArgMax(WINDOW)(y)), IMAGES, IMAGES),
    Row("window sum and scatter", scatter_to_maxima, IMAGES),
]
