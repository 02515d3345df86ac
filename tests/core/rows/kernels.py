from gradir.passes.kernels.pools import TileMax
from tests.support.table import Row

ROWS = [
    Row(
        "tile_max", TileMax(), ("h", 2, 4, 3, "n"), reference=lambda x: x.max((1, 3), keepdims=True)
    ),
]
