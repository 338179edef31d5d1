"""Importing this package turns on the patches that the installed training libraries need."""

# This file and the trigger run at every Python start, so even `typing` is left unimported.
from compatshim import trigger

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

__all__ = ["activate", "deactivate", "status"]
__version__ = "0.1.0"


def activate(
    *, enable: "Iterable[str] | str" = (), disable: "Iterable[str] | str" = (), strict: "bool | None" = None
) -> None:
    """Turn patching on. `enable` and `disable` take ids or patterns, and add to the COMPATSHIM_* variables."""
    from compatshim import engine

    engine.activate(enable, disable, strict)


def deactivate() -> None:
    """Undo every patch, and apply no more until `activate()`."""
    from compatshim import engine

    engine.deactivate()


def status() -> "dict[str, Any]":
    """The installed versions and each patch's state in this process, as `compatshim report --json` gives them."""
    from compatshim import engine

    return engine.status()


trigger.arm()
