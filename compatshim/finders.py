"""Answers for the modules that Python can't find, with the patches' finders."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from compatshim.effects import Mark

_by_package: dict[str, list[tuple[Any, Mark]]] = {}


class LastResort:
    """One finder for all patches, because the libraries try some missing imports again at every step."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        for finder, took_effect in _by_package.get(name.partition(".")[0], ()):
            spec: ModuleSpec | None = finder.find_spec(name, path, target)
            if spec is not None:
                took_effect()
                return spec
        return None


def add(package: str, finder: Any, took_effect: Mark) -> Callable[[], None]:
    """Returns what takes the finder away again, with the modules that it made."""
    _by_package.setdefault(package, []).append((finder, took_effect))
    if LastResort not in sys.meta_path:
        sys.meta_path.append(LastResort)  # last, so that a real module wins

    def remove() -> None:
        _by_package[package] = [added for added in _by_package[package] if added[0] is not finder]
        if not any(_by_package.values()):
            sys.meta_path = [other for other in sys.meta_path if other is not LastResort]
        for stale in [key for key, module in list(sys.modules.items()) if _loader_of(module) is finder]:
            del sys.modules[stale]
            parent, _, child = stale.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)

    return remove


class AliasFinder:
    def __init__(self, name: str, target: str) -> None:
        self._name, self._target = name, target

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == self._name else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        contents = vars(importlib.import_module(self._target))
        vars(module).update({name: value for name, value in contents.items() if not name.startswith("__")})


def _loader_of(module: object) -> object:
    return vars(module).get("__loader__") if type(module) is ModuleType else None
