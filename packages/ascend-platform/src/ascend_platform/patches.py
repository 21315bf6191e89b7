"""Every name of vLLM's or torch's that we replace. Each is put back when its block ends.

They cover classes that vLLM builds by name, with no factory, and its direct use of `torch.cuda`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType

import torch
import torch_npu
from vllm.compilation import breakable_cudagraph
from vllm.utils import torch_utils
from vllm.v1.worker.gpu import buffer_utils, cudagraph_utils, model_runner
from vllm.v1.worker.gpu.model_states import prompt_embeds

from ascend_platform.block_tables import BlockTables
from ascend_platform.graph_manager import GraphManager
from ascend_platform.graphs import Graph, borrowed
from ascend_platform.sampler import Sampler
from ascend_uva_buffer import UvaBuffer, default_mode


def building_runner() -> AbstractContextManager[None]:
    """While the runner builds its parts. They keep what they were built with."""
    return _replaced(
        (buffer_utils, "UvaBuffer", UvaBuffer),
        (buffer_utils, "NonUvaBuffer", UvaBuffer),
        # vLLM takes pinned memory to mean that kernels can read it.
        (buffer_utils, "is_uva_available", lambda: default_mode().zero_copy),
        # It would hand host addresses to a kernel, and CANN maps them elsewhere.
        (prompt_embeds, "is_uva_available", lambda: False),
        (model_runner, "BlockTables", BlockTables),
        (model_runner, "ModelCudaGraphManager", GraphManager),
        (model_runner, "Sampler", Sampler),
    )


def capturing_graphs() -> AbstractContextManager[None]:
    return _replaced(
        (torch.cuda, "CUDAGraph", Graph),
        (torch.cuda, "graph", torch_npu.npu.graph),
        (torch.cuda, "Stream", torch_npu.npu.Stream),
        (torch.cuda, "stream", torch_npu.npu.stream),
        (torch.cuda, "current_stream", torch_npu.npu.current_stream),
        # vLLM's own caches the stream, and sees changes only through torch.cuda.set_stream.
        (cudagraph_utils, "current_stream", torch_npu.npu.current_stream),
        # vLLM's own is in its CUDA extension.
        (torch_utils, "weak_ref_tensor", borrowed),
        (breakable_cudagraph, "weak_ref_tensor", borrowed),
    )


@contextmanager
def _replaced(*changes: tuple[ModuleType, str, object]) -> Iterator[None]:
    with ExitStack() as undo:
        for module, name, value in changes:
            # getattr fails loudly when a vLLM release has renamed the target.
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield
