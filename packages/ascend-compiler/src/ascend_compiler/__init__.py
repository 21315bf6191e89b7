"""A torch.compile backend and vLLM compiler for Ascend NPUs."""

from ascend_compiler.patterns import Pattern
from ascend_compiler.reports import Report, report

__all__ = ["Pattern", "Report", "report"]
