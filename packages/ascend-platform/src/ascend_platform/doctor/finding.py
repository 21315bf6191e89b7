"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Literal["ok", "warning", "error", "unknown"]  # unknown: an error hides the answer
    detail: str
    fix: str = ""
