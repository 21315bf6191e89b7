"""The vLLM platform plugin for Ascend NPUs. Every interpreter imports this file: keep it empty."""


def platform_class() -> str:
    """vLLM's entry point. It answers without an NPU too, so that vLLM never picks the CPU."""
    return "ascend_platform.platform.AscendPlatform"
