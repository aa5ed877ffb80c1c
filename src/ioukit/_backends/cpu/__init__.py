"""Fused SIMD kernels, compiled with llvmlite, for NumPy arrays and CPU tensors."""
