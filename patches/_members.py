"""Gives a class back a removed method or property, hidden from code that only probes for it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from compatshim import callers
from compatshim.patch import Editor, Mark


class Restored:
    def __init__(self, name: str, member: Any, last_release: str, took_effect: Mark) -> None:
        self.name, self.member, self.last_release, self.took_effect = name, member, last_release, took_effect

    def __get__(self, instance: object, owner: type) -> Any:
        if not compiling() and not callers.of_name().admit(self.name, self.last_release):
            raise AttributeError(f"'{owner.__name__}' object has no attribute '{self.name.rpartition('.')[2]}'")
        self.took_effect()
        return self.member.__get__(instance, owner)


class RestoredProperty(Restored):
    def __set__(self, instance: object, value: object) -> None:
        self.took_effect()
        self.member.__set__(instance, value)


def restore_members(edit: Editor, cls: str, last_release: str, members: Mapping[str, Any]) -> None:
    """A property without a setter gives way to an instance's own attribute of that name."""
    for name, member in members.items():
        kind = RestoredProperty if getattr(member, "fset", None) else Restored
        edit.add(f"{cls}.{name}", kind(f"{cls}.{name}", member, last_release, edit.took_effect))


def compiling() -> bool:
    """torch.compile can't trace a look at the stack."""
    compiler = sys.modules.get("torch.compiler")
    return hasattr(compiler, "is_compiling") and bool(compiler and compiler.is_compiling())
