"""The vLLM adapter. A platform returns these two names from its hooks and calls `configure`."""

from ascend_compiler.vllm.config import configure

COMPILER = "ascend_compiler.vllm.compiler.AscendCompiler"
PASS_MANAGER = "ascend_compiler.vllm.passes.AscendPassManager"

__all__ = ["COMPILER", "PASS_MANAGER", "configure"]
