"""Python bindings to the C++ kernels in `csrc/`."""
