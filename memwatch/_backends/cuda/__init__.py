"""torch's native CUDA allocator. The C++ is in csrc/backends/cuda/."""
