"""Settings in launch commands written for vllm-ascend: each is translated or has no effect here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.logger import init_logger

logger = init_logger(__name__)

_NO_SPLIT = "prefill and decode cannot be split between servers"
_NO_SPARSE = "there is no sparse attention"
_NO_BALANCING = "each data-parallel rank schedules by itself"
_NO_SHARDING = "layers are sharded by --tensor-parallel-size alone"
_NO_SEQUENCE_PARALLEL = "there is no sequence parallelism"
_CHOSEN = "the operators are chosen from the model and the chip"

# Keys of --additional-config and variables, with the reason that they do nothing.
NO_EFFECT = {
    "ascend_fusion_config": _CHOSEN,
    "enable_balance_scheduling": _NO_BALANCING,
    "enable_dsa_cp": _NO_SPARSE,
    "enable_flashcomm1": _NO_SEQUENCE_PARALLEL,
    "enable_fused_mc2": _CHOSEN,
    "enable_kv_nz": "the KV cache has the format that the chip's attention needs",
    "enable_reduce_sample": "every rank samples from the whole vocabulary",
    "enable_shared_expert_dp": _NO_SHARDING,
    "enable_sparse_li_c8": _NO_SPARSE,
    "eplb_config": "experts stay on the rank that loaded them",
    "finegrained_tp_config": _NO_SHARDING,
    "layer_sharding": _NO_SHARDING,
    "pa_shape_list": "the attention kernels are timed; ASCEND_ATTN_DECODE pins one",
    "recompute_scheduler_enable": _NO_SPLIT,
    "rl_config": "sleep and weight reload need only vLLM's own flags",
    "scheduler_config": "only ascend_scheduler_config changes the scheduler",
    "weight_prefetch_config": "weights are not prefetched",
    "xlite_graph_config": "decode already runs as whole graphs",
    "ascend_scheduler_config.decode_max_num_seqs": "use --max-num-seqs",
    "ascend_scheduler_config.enable_chunked_prefill": "use --[no-]enable-chunked-prefill",
    "ascend_scheduler_config.enable_pd_transfer": "prompts always go before decoding",
    "ascend_scheduler_config.long_prefill_token_threshold": "use --long-prefill-token-threshold",
    "ascend_scheduler_config.max_long_partial_prefills": "prompts start in vLLM's order",
    "VLLM_ASCEND_BALANCE_SCHEDULING": _NO_BALANCING,
    "VLLM_ASCEND_ENABLE_FLASHCOMM1": _NO_SEQUENCE_PARALLEL,
    "VLLM_USE_V1": "vLLM has only that engine",
    "VLLM_VERSION": "the installed vLLM's version is used",
}
_VARIABLES = {
    "VLLM_ASCEND_ENABLE_FUSED_MC2": "enable_fused_mc2",
    "VLLM_ASCEND_ENABLE_MLAPO": "enable_mlapo",
    "VLLM_ASCEND_ENABLE_NZ": "weight_nz_mode",
}


def translated(given: dict[str, Any]) -> dict[str, Any]:
    """`given` under today's names, with the variables. Where both are set, today's name wins."""
    result = dict(given)

    def carry(old: str, value: Any, target: dict[str, Any], new: str) -> None:
        if target.setdefault(new, value) != value:
            logger.warning_once("Ignoring %s, because %s is set too.", old, new)

    if "enable_weight_nz_layout" in result and result.pop("enable_weight_nz_layout"):
        carry("enable_weight_nz_layout", 2, result, "weight_nz_mode")
    if "fuse_muls_add" in result:
        section = dict(result.get("ascend_compilation_config") or {})
        carry("the outer fuse_muls_add", result.pop("fuse_muls_add"), section, "fuse_muls_add")
        result["ascend_compilation_config"] = section
    for variable, key in _VARIABLES.items():
        if text := os.environ.get(variable, "").strip():
            if not text.isdecimal():
                raise ValueError(f"{variable} must be a number, not {text!r}.")
            carry(variable, int(text), result, key)
    for variable in sorted(NO_EFFECT.keys() & os.environ.keys()):
        report_no_effect(variable, NO_EFFECT[variable])
    return result


def report_no_effect(name: str, reason: str) -> None:
    logger.warning_once("%s has no effect here: %s.", name, reason)


@contextmanager
def variables_hidden() -> Iterator[None]:
    """vLLM would call them unknown."""
    known = (NO_EFFECT.keys() | _VARIABLES.keys()) & os.environ.keys()
    hidden = {name: os.environ.pop(name) for name in known}
    try:
        yield
    finally:
        os.environ.update(hidden)
