"""This platform's part of `--additional-config`, as one frozen value."""

import difflib
from importlib.util import find_spec
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt
from vllm.config import VllmConfig
from vllm.logger import init_logger

from ascend_core import current_chip
from ascend_platform.carried_over import NO_EFFECT, report_no_effect, translated

logger = init_logger(__name__)

_VLLMS_KEYS = {"gdn_prefill_backend", "kda_decode_backend", "kda_prefill_backend"}


class SchedulerSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    enabled: bool = True


class Settings(BaseModel):
    """docs/configuration.md describes each field."""

    model_config = ConfigDict(frozen=True, title="--additional-config")

    ascend_scheduler_config: SchedulerSettings | None = None
    ascend_compilation_config: dict[str, Any] | None = None
    torchair_graph_config: dict[str, Any] | None = None
    # Older drivers have 2048 streams, of which HCCL and torch_npu take some.
    graph_stream_budget: PositiveInt = 1800
    weight_nz_mode: Literal[0, 1, 2] = 1  # FRACTAL_NZ for no weights, quantised ones, or all
    enable_mlapo: bool = True  # MLA's fused prolog, where its limits are met
    multistream_overlap_shared_expert: bool = False
    enable_cpu_binding: bool = True
    # Off by default, because vLLM and other plugins keep their keys in the same dict.
    strict: bool = False

    @classmethod
    def of(cls, vllm_config: VllmConfig) -> Self:
        return cls.model_validate(vllm_config.additional_config or {})

    @property
    def tiles_float_weights(self) -> bool:
        return self.weight_nz_mode == 2 or current_chip().needs_nz_weights


class _Normalised(dict[str, Any]):
    """vLLM checks its configuration again in the engine's process, which must not report again."""


def normalise(config: VllmConfig) -> None:
    """Puts older names and variables into `additional_config`, and reports what nothing reads."""
    if isinstance(config.additional_config, _Normalised):
        return
    if not isinstance(config.additional_config, dict):
        raise ValueError("--additional-config must be a JSON object.")
    given = config.additional_config = _Normalised(translated(config.additional_config))
    settings = Settings.of(config)
    scheduler = "ascend_scheduler_config"
    known = {*Settings.model_fields, *_VLLMS_KEYS}
    known |= {f"{scheduler}.{key}" for key in SchedulerSettings.model_fields}
    keys = {*given, *(f"{scheduler}.{key}" for key in given.get(scheduler) or ())}
    for key in sorted(keys - known):
        if key in NO_EFFECT:
            report_no_effect(key, NO_EFFECT[key])
            continue
        nearest = difflib.get_close_matches(key, sorted(known | NO_EFFECT.keys()), n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        message = f"--additional-config: {key!r} is unknown on Ascend.{hint}"
        if settings.strict:
            raise ValueError(message)
        logger.warning_once("%s", message)
    if settings.ascend_compilation_config and not find_spec("ascend_compiler"):
        report_no_effect("ascend_compilation_config", "install ascend-compiler for it")
