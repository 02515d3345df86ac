"""Bounds on what a file may ask for, so that a damaged one is refused quickly."""

MAX_NODES = 2_000_000
"""Nodes of a model, with every subgraph and every call of a function counted in full."""
MAX_NESTING = 24
"""Subgraphs and functions inside each other."""
MAX_RANK = 64
"""Axes of a tensor. This is NumPy's limit too."""
MAX_SIZE = 1 << 40
"""Elements along one axis."""
MAX_TRACKED_ELEMENTS = 1 << 12
"""Elements of a value that import works out, because an op may need it as a size or an axis."""
MAX_UNROLLED_STEPS, MAX_UNROLLED_NODES = 1 << 10, 100_000
"""Of a Loop that is written out because its steps differ in their shapes."""
MAX_SIZE_EXPRESSION = 4000
"""Characters of the formula for one size. With a longer one, the size is found at run time."""
MAX_PROTOBUF_BYTES = (1 << 31) - 1
