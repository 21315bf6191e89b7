"""Simulated Ascend NPUs under the unmodified torch_npu."""
