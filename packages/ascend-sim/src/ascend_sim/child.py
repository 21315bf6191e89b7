"""Calls a function in a fresh process with simulated NPUs."""

import importlib.util
import multiprocessing  # noqa: F401 (lets pickle find the classes of __mp_main__)
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from ascend_sim.errors import SimulationError
from ascend_sim.settings import environment

Result = TypeVar("Result")
_SERVE = "import sys; from ascend_sim.child import serve; serve(sys.argv.pop())"


def run(
    function: Callable[..., Result], *args: Any, env: dict[str, str] | None = None, **options: Any
) -> Result:
    """Return `function(*args)`, or raise what it raised. Arguments and result are pickled.

    The function must be defined at the top level of a file. `env` adds environment variables, and
    the options are those of `environment`.
    """
    name = getattr(function, "__qualname__", "<")
    file = getattr(sys.modules.get(function.__module__), "__file__", None)
    if "<" in name or file is None:
        raise ValueError(f"{function!r} must be defined at the top level of a file")
    variables = environment(**options) | (env or {})
    with tempfile.TemporaryDirectory() as folder:
        call = (
            sys.path,
            function.__module__,
            os.path.abspath(file),
            pickle.dumps((function, args)),
        )
        Path(folder, "call").write_bytes(pickle.dumps(call))
        status = subprocess.run([sys.executable, "-c", _SERVE, folder], env=variables).returncode
        if not Path(folder, "outcome").exists():
            raise SimulationError(f"The process running {name} ended with status {status}.")
        result, error = pickle.loads(Path(folder, "outcome").read_bytes())
    if error:
        raise error
    return result


def serve(folder: str) -> None:
    path, module, file, call = pickle.loads(Path(folder, "call").read_bytes())
    sys.path += [entry for entry in path if entry not in sys.path]
    try:
        _import_file(module, file)
        import torch_npu  # noqa: F401 (in case torch's autoloading is off)

        function, args = pickle.loads(call)
        outcome = pickle.dumps((function(*args), None))
    except BaseException as error:
        outcome = _pickle_error(error)
    Path(folder, "outcome").write_bytes(outcome)


def _import_file(name: str, file: str) -> None:
    """Scripts, and test files as pytest imports them, cannot be found again by name."""
    parts = name.split(".")
    if name != "__main__" and all(map(str.isidentifier, parts)):
        top = importlib.util.find_spec(parts[0])
        if top and top.origin and (len(parts) > 1 or top.origin == file):
            return
    for length in range(1, len(parts)):
        parent = ".".join(parts[:length])
        sys.modules.setdefault(parent, ModuleType(parent))
    # multiprocessing gives a script this name too, and the caller knows it once that is imported.
    spec = importlib.util.spec_from_file_location(name.replace("__main__", "__mp_main__"), file)
    assert spec and spec.loader
    sys.modules[name] = sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _pickle_error(error: BaseException) -> bytes:
    trace = "In the child process:\n" + "".join(traceback.format_exception(error))
    error.add_note(trace)
    try:
        pickle.loads(outcome := pickle.dumps((None, error)))
    except Exception:  # Many exception classes cannot be rebuilt from their arguments.
        return pickle.dumps((None, SimulationError(trace)))
    return outcome
