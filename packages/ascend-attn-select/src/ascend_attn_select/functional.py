"""torch's attention function, and its packed form."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ascend_attn_select.devices import capture_test
from ascend_attn_select.dispatch import Mask
from ascend_attn_select.entry import attend, by_torch
from ascend_attn_select.errors import ParametersInvalid
from ascend_attn_select.kernels.pytorch import torch_attention
from ascend_attn_select.structure import CAUSAL, Structure


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Mask = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, by the fastest kernel that is right.

    `attn_mask` may also be a `Structure`.
    """
    if dropout_p or (is_causal and attn_mask is not None) or query.is_nested:
        if not isinstance(attn_mask, Structure):
            options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
            return torch_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
        if is_causal or query.ndim != 4:
            raise ParametersInvalid("A Structure needs 4-D tensors, and takes is_causal's place")
        return by_torch(query, key, value, attn_mask, dropout_p, scale, "BNSD")
    mask = CAUSAL if is_causal else attn_mask
    q, k, v = query.shape, key.shape, value.shape
    if (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or q[1] == k[1])
    ):
        return attend(query, key, value, mask, scale, "BNSD", "")
    return _attend_broadcast(query, key, value, mask, scale, enable_gqa)


def _attend_broadcast(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float | None, grouped: bool
) -> Tensor:
    """Any number of leading axes, each of which may broadcast."""
    shapes = [list(each.shape) for each in (query, key, value)]
    if min(map(len, shapes)) < (3 if grouped else 2):
        raise ParametersInvalid(f"Query, key and value have too few dimensions: {shapes}")
    rank = max(map(len, shapes))
    query, key, value = (x[(None,) * (max(rank, 4) - x.ndim)] for x in (query, key, value))
    counts = [each.shape[-3] for each in (query, key, value)]
    heads = counts[0] if grouped or counts[0] != 1 else max(counts)
    if any(n != heads and (not n or heads % n if grouped else n != 1) for n in counts):
        remedy = "KV heads must divide the query's" if grouped else "pass enable_gqa=True"
        raise ParametersInvalid(f"The heads of {shapes} do not broadcast: {remedy}")
    if counts[1] != counts[2]:
        key, value = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (key, value))
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])

    def flat(tensor: Tensor, head_count: int = -1) -> Tensor:
        return tensor.expand(*batch, head_count, -1, -1).flatten(0, -4)

    if isinstance(mask, Tensor) and len(batch) > 1 and mask.ndim > 3:
        mask = flat(mask)
    out = attend(flat(query, heads), flat(key), flat(value), mask, scale, "BNSD", "")
    return out.reshape((*batch, *out.shape[1:])[-rank:])


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Sequence[int] | Tensor,
    key_offsets: Sequence[int] | Tensor | None = None,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
) -> Tensor:
    """Attention within each of several sequences, packed as [tokens, heads, head size].

    Offsets run from 0 to the number of tokens. Pass lists: a device tensor costs a wait per call.
    A sequence's last query stands at its last key. `window` is how many keys a query sees before
    and after its own, where None or -1 is all.
    """
    rows = _on_host(query_offsets)
    keys = rows if key_offsets is None else _on_host(key_offsets)
    before, after = (None if n is None or n < 0 else n for n in window or (None, None))
    make = Structure if torch.compiler.is_compiling() else _shared_structure
    structure = make(
        None, None if before is None else -before, 0 if causal else after, (rows, keys)
    )
    return attend(query, key, value, structure, scale, "TND", "")


_shared_structure = lru_cache(16)(Structure)  # all layers then pass one object, already hashed


def _on_host(offsets: Sequence[int] | Tensor) -> tuple[int, ...]:
    if isinstance(offsets, list | tuple):
        return tuple(offsets)
    if isinstance(offsets, Tensor) and capture_test(offsets.device.type)():
        raise ParametersInvalid("Offsets on the device cannot be read in a graph; pass a list")
    return tuple(torch.as_tensor(offsets).tolist())
