"""Names for a model's weights and caches, by which a stored graph finds them in a later process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention

from ascend_platform.mla.attention import LatentAttention


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: holder[key].data for name, holder, key in _places(model)}


@contextmanager
def weights_replaced(model: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    with ExitStack() as undo:
        for name, holder, key in list(_places(model)):
            undo.callback(holder.__setitem__, key, holder[key])
            holder[key] = tensors[name]
        yield


def planes_of(model: nn.Module) -> dict[str, Tensor]:
    """Two for each attention layer, as [blocks, block size, KV heads, size]."""
    found = {}
    for layer in model.modules():
        if isinstance(layer, LatentAttention):
            planes, heads = layer.planes(), 1
        elif isinstance(layer, Attention):
            planes, heads = layer.kv_cache.unbind(1), layer.num_kv_heads
        else:
            continue
        for index, plane in enumerate(planes):
            found[f"{layer.layer_name}:{index}"] = plane.unflatten(2, (heads, -1))
    return found


def _places(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each tensor's name, and the dict and key under which its layer finds it."""
    for path, layer in model.named_modules():
        holders: list[tuple[str, dict[str, Any]]] = [
            (path, holder) for holder in (layer._parameters, layer._buffers, vars(layer))
        ]
        if (prolog := getattr(layer, "prolog", None)) is not None:
            holders += [(f"{path}.prolog", holder) for holder in (vars(prolog), prolog.scales)]
        for owner, holder in holders:
            for key, value in holder.items():
                if isinstance(value, Tensor) and not value.is_cpu and key != "kv_cache":
                    yield f"{owner}.{key}", holder, key
