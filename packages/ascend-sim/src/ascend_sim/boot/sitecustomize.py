"""Python runs this at start-up in each process that has the simulator's PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

# The command may start other interpreters too: an old one, or one from another environment.
if "ASCEND_SIM" in os.environ and sys.hexversion >= 0x030B0000:
    _beside = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    _package = PathFinder.find_spec("ascend_sim", [_beside])
    assert _package and _package.loader
    sys.modules["ascend_sim"] = module_from_spec(_package)
    _package.loader.exec_module(sys.modules["ascend_sim"])

    from ascend_sim.startup import install

    install()

_elsewhere = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_shadowed = PathFinder.find_spec("sitecustomize", _elsewhere)
if _shadowed and _shadowed.loader:
    _shadowed.loader.exec_module(module_from_spec(_shadowed))
