"""Runs code around the first import of a module, without importing it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], AbstractContextManager[None]]


def around_import(name: str, hook: Hook) -> None:
    """Run the body of the Python module `name` inside `with hook(module)`."""
    if name in sys.modules:
        with hook(sys.modules[name]):
            return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _Finder.hooks[name] = hook


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _Finder.hooks[self.name](module):
            super().exec_module(module)


class _Finder:
    hooks: dict[str, Hook] = {}  # noqa: RUF012

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in cls.hooks else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec
