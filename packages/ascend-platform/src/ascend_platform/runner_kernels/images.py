"""Twin of the kernel that gives each token of a vision-language model its three positions."""

import torch
from torch import Tensor

from ascend_platform.runner_kernels.indexing import count_to, owners
from ascend_platform.runner_kernels.twin import twin


@twin(
    "mm.rope._prepare_rope_positions_kernel",
    {
        "positions": torch.zeros(3, 1201, dtype=torch.int64),
        "prefill_positions": torch.arange(18 * 64, dtype=torch.int32).view(18, 64),
        "prefill_positions_stride0": 3 * 64,
        "prefill_positions_stride1": 64,
        "prefill_delta": torch.arange(-6, 0, dtype=torch.int32),
        "prefill_lens": "prefill_len",
        "input_positions": torch.arange(20, 1220) % 64,
        "NUM_DIMS": 3,
    },
)
def prepare_rope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    input_positions: Tensor,
    NUM_DIMS: int,
) -> None:
    tokens = len(input_positions)
    request, offset, inside = owners(query_start_loc, len(idx_mapping), tokens)
    row, axis = idx_mapping[request], count_to(NUM_DIMS, request)[:, None]
    prefilling = input_positions[count_to(tokens, row) - offset * inside] < prefill_lens[row]
    place = input_positions.clamp(0, prefill_positions.shape[1] - 1)
    listed = prefill_positions[row * NUM_DIMS + axis, place].long()
    wanted = torch.where(prefilling, listed, input_positions + prefill_delta[row])
    positions[:, :tokens] = torch.where(inside, wanted, positions[:, :tokens])
