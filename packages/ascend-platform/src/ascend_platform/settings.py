"""This platform's part of `--additional-config`, as one frozen value."""

import difflib
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator
from vllm.config import VllmConfig
from vllm.logger import init_logger

logger = init_logger(__name__)


class Section(BaseModel):
    """Unknown keys only warn, because vLLM and other plugins keep theirs in the same dict."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _report_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            for key in sorted(given.keys() - cls.model_fields.keys()):
                nearest = difflib.get_close_matches(key, cls.model_fields, n=1)
                hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
                logger.warning_once("--additional-config: %r is unknown on Ascend.%s", key, hint)
        return given


class SchedulerSettings(Section):
    enabled: bool = True


class Settings(Section):
    ascend_scheduler_config: SchedulerSettings | None = None
    ascend_compilation_config: dict[str, Any] | None = None  # read by ascend-compiler
    # Older drivers have 2048 streams, of which HCCL and torch_npu take some.
    graph_stream_budget: PositiveInt = 1800
    weight_nz_mode: Literal[0, 1, 2] = (
        1  # FRACTAL_NZ for no weights, for quantised ones, or for all
    )
    enable_mlapo: bool = True  # MLA's fused prolog, where its limits are met
    multistream_overlap_shared_expert: bool = False
    enable_cpu_binding: bool = True

    @classmethod
    def of(cls, vllm_config: VllmConfig) -> Self:
        return cls.model_validate(vllm_config.additional_config or {})
