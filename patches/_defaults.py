"""Changes the default of a dataclass field, for its constructor, its argument parsers and later subclasses."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from compatshim.patch import Editor, Original


def change_defaults(edit: Editor, cls: str, defaults: dict[str, Any]) -> None:
    fields = dict(getattr(edit.module, cls).__dataclass_fields__)
    known = {name: default for name, default in defaults.items() if name in fields}
    for name, default in known.items():
        fields[name] = copy.copy(fields[name])
        fields[name].default, fields[name].default_factory = default, dataclasses.MISSING

    def construct(original: Original, instance: object, /, *args: Any, **kwargs: Any) -> None:
        by_position = list(fields)[: len(args)]
        original(instance, *args, **{**{k: v for k, v in known.items() if k not in by_position}, **kwargs})

    edit.replace(f"{cls}.__dataclass_fields__", fields)
    edit.wrap(f"{cls}.__init__", construct)
