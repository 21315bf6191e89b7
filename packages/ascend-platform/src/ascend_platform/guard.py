"""Explains why torch_npu cannot load, where it would print a stack of unrelated errors or abort.

`import vllm` imports torch, and torch imports torch_npu, before any plugin runs. So a `.pth` file
installs this hook at interpreter start. It acts only on an import that is about to fail.
"""

import sys

NO_CANN = (
    "CANN's libraries cannot be loaded ({error}). Install the CANN toolkit, its operator package "
    "and the NPU driver, then run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`."
)
WRONG_TORCH = (
    "torch {version} is built for {accelerator}, and torch_npu needs the CPU build. Run "
    "`pip install torch==2.14.0+cpu --index-url https://download.pytorch.org/whl/cpu`."
)


def problems() -> list[str]:
    """What would stop torch_npu from loading into this process, each with its remedy."""
    import ctypes

    found = []
    try:
        ctypes.CDLL("libascendcl.so")
    except OSError as error:
        found.append(NO_CANN.format(error=error))
    # torch_npu's own test, which it makes only after loading libraries that may abort.
    if (torch := sys.modules.get("torch")) is not None:
        accelerator = torch._C._get_accelerator().type
        if accelerator not in ("cpu", "npu"):
            found.append(WRONG_TORCH.format(version=torch.__version__, accelerator=accelerator))
    return found


class _Guard:
    """Wraps torch_npu's loader, not its lookup, since `find_spec` alone must stay harmless."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch_npu":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name)
        if spec is not None and spec.loader is not None:
            spec.loader.create_module = _check  # type: ignore[method-assign]
        return spec


def _check(spec: object) -> None:
    if found := problems():
        message = "\n- ".join(["Ascend NPUs cannot be used:", *found])
        # vLLM cannot start without torch_npu, and torch would bury an ImportError under its own.
        raise SystemExit(message) if "vllm" in sys.modules else ImportError(message)


def install() -> None:
    from importlib.machinery import PathFinder

    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Guard())  # type: ignore[arg-type]
