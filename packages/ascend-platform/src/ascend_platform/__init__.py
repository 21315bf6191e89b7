"""The vLLM platform plugin for Ascend NPUs."""
