"""Reading and changing the arguments of a trl trainer's constructor."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

from compatshim.patch import Original


def by_name(constructor: Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The call's arguments, all as keywords. `args` leaves out self."""
    names = list(inspect.signature(constructor).parameters)[1:]
    if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
        inspect.signature(constructor).bind(None, *args, **kwargs)  # raises Python's own error
    return {**dict(zip(names, args)), **kwargs}


def is_defined_in(module: ModuleType, trainer: str) -> bool:
    """A trainer that has moved leaves a subclass behind, which only passes its arguments on."""
    cls = vars(module).get(trainer)
    return (
        cls is not None and cls.__module__ == module.__name__ and "model" in inspect.signature(cls.__init__).parameters
    )


def columns(dataset: Any) -> list[str]:
    return list(getattr(dataset, "column_names", None) or next(iter(dataset), ()))


def for_each_dataset(call: dict[str, Any], change: Any) -> None:
    for name in ("train_dataset", "eval_dataset"):
        given = call.get(name)
        if isinstance(given, dict):
            call[name] = {key: change(dataset) for key, dataset in given.items()}
        elif given is not None:
            call[name] = change(given)


def is_peft(model: Any) -> bool:
    return any(cls.__name__ == "PeftModel" for cls in type(model).__mro__)
