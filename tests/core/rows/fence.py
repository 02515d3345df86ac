import gradir as gr
from gradir.ops.fence import Fence
from tests.support.table import Row, booleans, integers


def first(x, *awaited):
    return x


ROWS = [
    Row("fence", Fence(), ("n", 4), (2, "h", 3), reference=first),
    Row(
        "fence_after_any_type", Fence(), (3,), (), booleans("n"), integers(0, 9, 2), reference=first
    ),
    Row("fence_of_booleans", Fence(), booleans("n", 2), (3,), reference=first),
    Row("fence_of_an_integer", Fence(), integers(-9, 9), (3,), reference=first),
    Row("fence_after_nan", lambda x, t: Fence()(x, gr.log(-abs(t))), (2, 3), (4,), reference=first),
]
