"""Twins of the kernels that draw a token, with the same noise for the same seed and position."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_platform.runner_kernels.indexing import count_to
from ascend_platform.runner_kernels.scene import LOGITS, VOCAB
from ascend_platform.runner_kernels.twin import twin

_DRAFT_SALT = 1 << 30  # added to a drafter's positions, so that its noise is not the target's
_BLOCKS = -(-VOCAB // 1024)
_SAMPLE = {
    "local_argmax": "block_winners",
    "local_max": "block_scores",
    "logits_cache": None,
    "logits_cache_stride_0": 0,
    "logits_cache_stride_1": 0,
    "logits_cache_col": None,
    "logits_cache_source": None,
    "logits_cache_row_mapping": None,
    "bias": None,
    "temp": "temperature",
    "IS_DRAFTING": False,
    "APPLY_TEMPERATURE": False,
    "USE_FP64": False,
    "PER_TOKEN_COL": False,
    "HAS_BIAS": False,
}
_DRAFT_SAMPLE = _SAMPLE | {
    "logits_cache": "draft_logits",
    "logits_cache_stride_0": 3 * VOCAB,
    "logits_cache_stride_1": VOCAB,
    "logits_cache_col": "expanded_local_pos",
    "IS_DRAFTING": True,
    "APPLY_TEMPERATURE": True,
    "PER_TOKEN_COL": True,
}


def gumbel_noise(seed: Tensor, pos: Tensor, vocab: int) -> Tensor:
    """float32 [rows, vocab]: MurmurHash3 of (seed, position, token), as vLLM defines it."""
    state = torch.zeros_like(seed, dtype=torch.int32)
    for word in (seed.int(), (seed >> 32).int(), pos.int()):
        state = _mix(state, word)
    # From here on tensors are [rows, vocab], so they are changed in place.
    state = _mix(state[:, None], count_to(vocab, seed).int()).bitwise_xor_(16)
    state.bitwise_xor_(_shifted(state, 16)).mul_(_signed(0x85EBCA6B))
    state.bitwise_xor_(_shifted(state, 13)).mul_(_signed(0xC2B2AE35))
    high = _shifted(state, 16)
    low = state.bitwise_xor_(high).bitwise_and_(0xFFFF)
    uniform = low.float().add_(0.5).mul_(2**-32).add_(high.float(), alpha=2**-16)
    return uniform.clamp_(max=1 - 2**-24).neg_().log1p_().neg_().log_().neg_()


def _mix(state: Tensor, word: Tensor) -> Tensor:
    word = _rotated(word * _signed(0xCC9E2D51), 15) * 0x1B873593
    # Rotating both before they are combined is the same, and spares doing it after broadcasting.
    return (_rotated(state, 13) ^ _rotated(word, 13)).mul_(5).add_(_signed(0xE6546B64))


# NPUs have no uint32 arithmetic; int32 wraps to the same bits.
def _signed(constant: int) -> int:
    return constant - (1 << 32)


def _shifted(value: Tensor, bits: int) -> Tensor:
    return (value >> bits).bitwise_and_((1 << (32 - bits)) - 1)


def _rotated(value: Tensor, bits: int) -> Tensor:
    return (value * (1 << bits)) | _shifted(value, 32 - bits)


@twin("sample.gumbel._gumbel_sample_kernel", _SAMPLE, _DRAFT_SAMPLE, grid=(LOGITS, _BLOCKS))
def draw_in_blocks(
    local_argmax: Tensor,
    local_max: Tensor,
    logits_cache: Tensor | None,
    logits_cache_col: Tensor,
    logits_cache_source: Tensor | None,
    logits_cache_row_mapping: Tensor | None,
    logits: Tensor,
    bias: Tensor | None,
    expanded_idx_mapping: Tensor,
    seeds: Tensor,
    pos: Tensor,
    temp: Tensor,
    BLOCK_SIZE: int,
    IS_DRAFTING: bool,
    APPLY_TEMPERATURE: bool,
) -> None:
    rows, vocab = logits.shape
    live = expanded_idx_mapping[:rows] >= 0
    row = expanded_idx_mapping[:rows].long() * live
    temperature, seed = (temp[row] * live)[:, None], seeds[row]
    if bias is not None:
        logits = logits + bias
    if logits_cache is not None:
        step = logits_cache_col.long().view(-1)[:rows].expand(rows)
        slot = row if logits_cache_row_mapping is None else logits_cache_row_mapping[row].long()
        kept = logits if logits_cache_source is None else logits_cache_source
        _keep(logits_cache[..., :vocab], slot, step, kept, live & (slot >= 0))
        seed = seed ^ (step << 32)
    scores = logits.float()
    if APPLY_TEMPERATURE:
        scores = scores / temperature.masked_fill(temperature == 0, 1)
    noise = gumbel_noise(seed, pos[:rows] + _DRAFT_SALT * IS_DRAFTING, vocab)
    scores = F.pad(
        noise.mul_(temperature != 0).add_(scores), (0, -vocab % BLOCK_SIZE), value=-math.inf
    )
    best, winner = scores.view(rows, -1, BLOCK_SIZE).max(2)
    local_max.copy_(best)
    local_argmax.copy_(winner + count_to(winner.shape[1], row) * BLOCK_SIZE)


def _keep(cache: Tensor, slot: Tensor, step: Tensor, logits: Tensor, wanted: Tensor) -> None:
    # An unwanted row repeats the write of a wanted one, so that no two writes disagree.
    source = torch.where(wanted, count_to(len(slot), slot), wanted.int().argmax())
    cells = slot[source].clamp(min=0), step[source]
    cache[cells] = torch.where(wanted[source][:, None], logits[source], cache[cells])


@twin(
    "sample.gumbel._gumbel_combine_kernel",
    _SAMPLE | {"sampled": "logits_indices", "num_blocks": _BLOCKS, "PADDED_NUM_BLOCKS": 16},
    grid=(LOGITS,),
)
def pick_block(local_argmax: Tensor, local_max: Tensor, sampled: Tensor) -> None:
    sampled.copy_(local_argmax.gather(1, local_max.argmax(1, keepdim=True))[:, 0])
