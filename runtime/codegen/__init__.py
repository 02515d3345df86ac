"""What the kernels of all devices are generated with: the loop IR, and nests' values in it."""
