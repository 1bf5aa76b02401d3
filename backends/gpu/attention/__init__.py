"""The attention backends for CUDA and ROCm. Importing this package does not import torch."""
