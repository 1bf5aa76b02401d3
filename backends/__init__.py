"""The hardware backends, imported as `accel.backends`.

`cpu`, `cuda`, `rocm` and `npu` each define one Platform. `gpu` holds the code that CUDA and ROCm
share, and `generic` the code that works on any device.
"""
