"""Names that one library imports from another that lacks them.

They are lent to that library alone, and never to a probe: code that tests for a name must still learn the truth.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
