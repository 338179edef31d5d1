"""Importing this package turns on the patches that the installed training libraries need."""

# This file and the trigger run at every Python start, so even `typing` is left unimported.
from compatshim.trigger import arm as _arm

TYPE_CHECKING = False
if TYPE_CHECKING:
    from compatshim.engine import activate, deactivate, status

__all__ = ["activate", "deactivate", "status"]
__version__ = "0.1.1"


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'compatshim' has no attribute '{name}'")
    from compatshim import engine

    return getattr(engine, name)


_arm()
