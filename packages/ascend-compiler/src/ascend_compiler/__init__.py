"""A torch.compile backend and vLLM compiler for Ascend NPUs."""
