"""Explains why torch_npu cannot load, where it would print a stack of unrelated errors or abort.

`import vllm` imports torch, and torch imports torch_npu, before any plugin runs. So a `.pth` file
installs this hook at interpreter start. It acts only on an import that is about to fail.
"""

import sys

SET_UP_CANN = "source /usr/local/Ascend/ascend-toolkit/set_env.sh"
INSTALL_CPU_TORCH = "uv pip install --torch-backend cpu torch==2.14.0+cpu torchvision==0.29.2+cpu"


def _problems() -> list[str]:
    """What would stop torch_npu from loading into this process, each with its remedy."""
    import contextlib
    import ctypes

    found = []
    try:
        ctypes.CDLL("libascendcl.so")
    except OSError as error:
        found.append(
            f"CANN's libraries cannot be loaded ({error}). Install the NPU driver, the CANN "
            f"toolkit and its operator package, then run `{SET_UP_CANN}`."
        )
    if (torch := sys.modules.get("torch")) is not None and torch.version.cuda:
        # Loading aborts if CUDA's allocator has registered this option, which torch_npu has too.
        settings = torch._C._accelerator_getAllocatorSettings()
        with contextlib.suppress(ValueError):
            torch._C._accelerator_setAllocatorSettings("pinned_reserve_segment_size_mb:1")
            found.append(
                f"torch {torch.__version__} is built for CUDA, and torch_npu needs the CPU build. "
                f"Run `{INSTALL_CPU_TORCH}`."
            )
        with contextlib.suppress(ValueError):  # They may name options of torch_npu's.
            torch._C._accelerator_setAllocatorSettings(settings)
    return found


class _Guard:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch_npu._C" and (found := _problems()):
            message = "\n- ".join(["Ascend NPUs cannot be used:", *found])
            # vLLM cannot start without torch_npu, and torch would bury an ImportError.
            raise SystemExit(message) if "vllm" in sys.modules else ImportError(message)


def install() -> None:
    sys.meta_path.insert(0, _Guard())
