"""Triton kernels for the fusions that torch_npu has no operator for."""
