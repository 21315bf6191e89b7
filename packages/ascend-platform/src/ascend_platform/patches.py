"""Every name of vLLM's or torch's that we replace. Each is put back when its block ends.

Imports wait for first use, since vLLM's front end needs none of the runner's modules.
"""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module

import torch_npu

_GPU = "vllm.v1.worker.gpu"
_STREAMS = [
    ("torch.cuda", name, getattr(torch_npu.npu, name))
    for name in ("Stream", "stream", "current_stream")
]


def inspecting_models() -> AbstractContextManager[None]:
    """While an engine is configured.

    vLLM imports itself again in a child, for 10 s or more, in case a model's module initialises
    the device. If one does, the platform has the workers spawned instead of forked.
    """
    return _replaced(("vllm.model_executor.models.registry", "_run_in_subprocess", lambda f: f()))


def building_runner() -> AbstractContextManager[None]:
    """While the runner builds its parts, by name and with no factory. They keep what they got."""
    from ascend_platform.attention.atb import allocate_caches
    from ascend_platform.block_tables import BlockTables
    from ascend_platform.graph_manager import GraphManager
    from ascend_platform.pipeline import PPHandler
    from ascend_platform.prompt_embeds import PromptEmbeds
    from ascend_platform.quantisation.biases import initialize_described_model
    from ascend_platform.sampler import Sampler
    from ascend_platform.speculation.runner import new_drafter
    from ascend_platform.speculation.verifier import Verifier
    from ascend_uva_buffer import UvaBuffer, default_mode

    return _replaced(
        (f"{_GPU}.buffer_utils", "UvaBuffer", UvaBuffer),
        (f"{_GPU}.buffer_utils", "NonUvaBuffer", UvaBuffer),
        # vLLM takes pinned memory to mean that kernels can read it.
        (f"{_GPU}.buffer_utils", "is_uva_available", lambda: default_mode().zero_copy),
        (f"{_GPU}.attn_utils", "allocate_kv_cache", allocate_caches),
        (f"{_GPU}.model_states.default", "PromptEmbedsState", PromptEmbeds),
        (f"{_GPU}.model_runner", "BlockTables", BlockTables),
        (f"{_GPU}.model_runner", "ModelCudaGraphManager", GraphManager),
        (f"{_GPU}.model_runner", "PPHandler", PPHandler),
        (f"{_GPU}.model_runner", "Sampler", Sampler),
        (f"{_GPU}.model_runner", "RejectionSampler", Verifier),
        (f"{_GPU}.model_runner", "init_speculator", new_drafter),
        # There is no hook between building a model and loading its weights.
        (
            "vllm.model_executor.model_loader.base_loader",
            "initialize_model",
            initialize_described_model,
        ),
    )


def npu_streams() -> AbstractContextManager[None]:
    """While a pipeline stage relays tokens, for which vLLM calls `torch.cuda` directly."""
    return _replaced(*_STREAMS)


def capturing_graphs() -> AbstractContextManager[None]:
    """While vLLM captures graphs, for which it calls `torch.cuda` directly."""
    from ascend_platform.graphs import Graph, borrowed

    return _replaced(
        ("torch.cuda", "CUDAGraph", Graph),
        ("torch.cuda", "graph", torch_npu.npu.graph),
        *_STREAMS,
        # vLLM's own caches the stream, and sees changes only through torch.cuda.set_stream.
        (f"{_GPU}.cudagraph_utils", "current_stream", torch_npu.npu.current_stream),
        ("vllm.compilation.cuda_graph", "current_stream", torch_npu.npu.current_stream),
        # Its two collections of the whole heap take longer than the capture.
        (f"{_GPU}.model_runner", "freeze_gc_for_cudagraph_capture", _gc_paused),
        # vLLM's own is in its CUDA extension.
        ("vllm.utils.torch_utils", "weak_ref_tensor", borrowed),
        ("vllm.compilation.breakable_cudagraph", "weak_ref_tensor", borrowed),
    )


@contextmanager
def running_without_triton() -> Iterator[None]:
    """For the runner's life: vLLM's placeholder for Triton lacks a function that launches call."""
    from vllm.triton_utils import HAS_TRITON, triton
    from vllm.utils.math_utils import next_power_of_2

    with ExitStack() as undo:
        if not HAS_TRITON:
            triton.next_power_of_2 = next_power_of_2
            undo.callback(vars(triton).pop, "next_power_of_2", None)
        yield


@contextmanager
def _gc_paused() -> Iterator[None]:
    """A collection inside a capture could destroy an older graph, which breaks the capture."""
    gc.collect()  # quick, as the worker has frozen the objects that imports made
    with ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        yield


@contextmanager
def _replaced(*changes: tuple[str, str, object]) -> Iterator[None]:
    # All imports first: a module imported half-way would copy a replacement and keep it.
    targets = [(import_module(module), name, value) for module, name, value in changes]
    with ExitStack() as undo:
        for module, name, value in targets:
            # getattr fails loudly when a vLLM release has renamed the target.
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield
