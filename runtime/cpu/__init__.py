"""The CPU's generated kernels: a schedule for each kind of nest, and the C that it becomes."""
