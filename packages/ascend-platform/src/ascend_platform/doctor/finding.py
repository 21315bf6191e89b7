"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Literal["ok", "warning", "error", "unknown"]  # unknown: an error hides the answer
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        line = f"{self.status:8}{self.topic:13}{self.detail}"
        return f"{line}\n{'':21}fix: {self.fix}" if self.fix else line
