"""Names that one library imports from another that lacks them.

They are lent to that library alone, and never to a probe: code that tests for a name must still learn the truth.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from compatshim import callers, versions
from compatshim.editor import MISSING
from compatshim.patch import Editor


@dataclass(frozen=True)
class Loans:
    borrowers: tuple[str, ...]
    names: Mapping[str, Callable[[], object]]  # by dotted name

    def offer(self, edit: Editor, also: tuple[str, ...] = ()) -> None:
        edit.fall_back(self._provide)
        for module in also:
            edit.also(module, lambda there: there.fall_back(self._provide))

    def _provide(self, module: str, name: str) -> object:
        source = self.names.get(f"{module}.{name}")
        return source() if source and is_needed_by(*self.borrowers) else MISSING


@dataclass(frozen=True)
class LentModule:
    """It is in `sys.modules` only until the borrower's import has taken a name from it."""

    name: str
    borrowers: tuple[str, ...]
    contents: Mapping[str, object]

    def offer(self, edit: Editor) -> None:
        edit.add_finder(self.name, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == self.name and is_needed_by(*self.borrowers) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = self._hand_out

    def _hand_out(self, name: str) -> object:
        if name not in self.contents:
            raise AttributeError(f"module '{self.name}' has no attribute '{name}'")
        package, _, child = self.name.rpartition(".")
        sys.modules.pop(self.name, None)
        vars(sys.modules[package]).pop(child, None)
        return self.contents[name]


def is_needed_by(*borrowers: str) -> bool:
    """Call this below a `__getattr__` or a finder."""
    return callers.package() in borrowers and not callers.of_name().probing


def taken_from(module: str, name: str) -> Callable[[], object]:
    return lambda: getattr(importlib.import_module(module), name)


def placeholder(dotted: str, since: str) -> Callable[[], type]:
    """Stands for a class or a function. It can be imported and subclassed, and nothing is an instance of it."""
    library, name = dotted.partition(".")[0], dotted.rpartition(".")[2]

    def refusal() -> str:
        installed = versions.find(library)
        return (
            f"{dotted} is really needed here, and {library} {installed and installed.version} lacks it. "
            f'Run: pip install "{library}>={since}"'
        )

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(refusal())

    class Absent(type):
        def __getattr__(cls, attribute: str) -> NoReturn:
            raise AttributeError(refusal())

    made = Absent(name, (), {"__new__": refuse})
    return lambda: made


def placeholders(since: Mapping[str, str]) -> dict[str, Callable[[], object]]:
    return {dotted: placeholder(dotted, release) for dotted, release in since.items()}
