"""Tells a model's own code from the library's, and code for transformers 4 from code for 5."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from compatshim import era
from compatshim.trigger import LIBRARIES


def own_classes(cls: type) -> list[type]:
    """The classes in its hierarchy that come from no library."""
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in (*LIBRARIES, "builtins", "abc")]


def own_method(cls: type, name: str) -> Any:
    """The method, if the class that it comes from is no library's."""
    defining = next((base for base in cls.__mro__ if name in vars(base)), None)
    return vars(defining)[name] if defining in own_classes(cls) else None


def takes(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def takes_any_keyword(function: Any) -> bool:
    return any(found.kind is found.VAR_KEYWORD for found in inspect.signature(function).parameters.values())


def is_old_config(cls: type) -> bool:
    """transformers 5 spells it PreTrainedConfig, and its configs are dataclasses with no __init__."""
    written = [base for base in own_classes(cls) if "__init__" in vars(base) and not is_generated(base.__init__)]  # type: ignore[misc]
    return any(era.is_old() or "PreTrainedConfig" not in namespace(base) for base in written)


def is_generated(function: Any) -> bool:
    return bool(inspect.unwrap(function).__code__.co_filename == "<string>")


def namespace(cls: type) -> dict[str, Any]:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})
