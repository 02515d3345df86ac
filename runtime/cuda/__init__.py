"""Generated CUDA kernels and cuDNN calls: compiling, loading and launching them."""
