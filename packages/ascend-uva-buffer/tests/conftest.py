import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_uva_buffer import default_mode


@pytest.fixture(params=["cpu", "npu", "cuda"])
def device(request):
    if request.param == "npu":
        return request.getfixturevalue("npu")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device(request.param)


@pytest.fixture
def accelerator(device):
    if device.type == "cpu":
        pytest.skip("the CPU has no streams")
    return device


@pytest.fixture(params=[False, True], ids=["mirror", "zero_copy"])
def zero_copy(request, device):
    if request.param and device.type == "npu" and not default_mode(device).zero_copy:
        pytest.skip("test_modes.py runs this in a process with registration on")
    return request.param


@pytest.fixture
def read():
    """The bytes that a kernel sees in a device tensor."""
    return lambda tensor: tensor.reshape(-1).view(torch.uint8).clone().cpu().numpy().tobytes()


@dataclass
class Traffic:
    copies: list = field(default_factory=list)  # the bytes of each
    scatters: list = field(default_factory=list)  # the indices of each
    allocations: int = 0


class Watch(TorchDispatchMode):
    def __enter__(self):
        super().__enter__()
        self.traffic = Traffic()
        return self.traffic

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default:
            target, source, non_blocking = args
            assert non_blocking and (target.is_cpu or source.is_pinned())
            self.traffic.copies.append(source.nbytes)
        elif func is torch.ops.aten.index_copy_.default:
            self.traffic.scatters.append(args[2].tolist())
        elif not func.is_view and func is not torch.ops.aten.is_pinned.default:
            self.traffic.allocations += 1
        return func(*args, **(kwargs or {}))


@pytest.fixture
def watch():
    """Records torch's work, and checks that each copy is asynchronous and from pinned memory."""
    return Watch


@pytest.fixture
def busy(accelerator):
    """Inside, the current stream is behind a long kernel. Gives an event that follows it."""

    @contextmanager
    def hold():
        with ExitStack() as stack:
            if accelerator.type == "npu" and "ASCEND_SIM" in os.environ:
                import ascend_sim

                # The simulator holds back a copy from pinned memory, and all that follows it.
                stack.enter_context(ascend_sim.busy())
                torch.zeros(1).pin_memory().to(accelerator, non_blocking=True)
            else:
                square = torch.zeros(8192, 8192, dtype=torch.float16, device=accelerator)
                for _ in range(200):
                    square @ square
            yield torch.accelerator.current_stream().record_event()
        torch.accelerator.synchronize()

    return hold
