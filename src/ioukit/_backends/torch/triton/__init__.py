"""Fused Triton kernels for CUDA tensors, written from the same programs as the CPU's."""
