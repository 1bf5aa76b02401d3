"""Attention on CUDA and ROCm. Importing this does not import torch."""
