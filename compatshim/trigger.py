"""Notices imports of watched modules. It runs at every Python start, so it imports only os and sys."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

LIBRARIES = ("torch", "transformers", "accelerate", "trl", "peft", "deepspeed")
HUB = "huggingface_hub"  # patched too, and often imported before any of them
OFF = ("off", "0", "false", "no")
ON = ("on", "1", "true", "yes")

watched = {*LIBRARIES, HUB}  # the engine adds the modules that its patches name
_searching: "set[str]" = set()  # other import hooks ask every finder again, this one included


class Finder:
    """Lets the other finders do the search, and only wraps their loader: importing here could deadlock."""

    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in watched or name in _searching:
            return None
        _searching.add(name)
        try:
            for finder in tuple(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _watching(name, spec.loader)
                    return spec
        finally:
            _searching.discard(name)
        return None


def _watching(name: str, real: "Any") -> "Any":
    class Loader:  # defined here, so that a start which imports no library doesn't pay for it
        def __getattr__(self, attribute: str) -> "Any":
            return getattr(real, attribute)

        def exec_module(self, module: "Any") -> None:
            if getattr(module.__spec__, "loader", None) is self:
                module.__spec__.loader = real
            if module.__loader__ is self:
                module.__loader__ = real
            engine = _started_engine() if Finder in sys.meta_path else None
            if engine is not None and name in LIBRARIES:
                engine.library_loading(name)
            real.exec_module(module)
            if engine is not None:
                engine.module_loaded(name)

    return Loader()


def _started_engine() -> "Any":
    try:
        from compatshim import engine

        engine.start()
    except Exception as error:  # a damaged install must not take the user's import down with it
        if _variable("COMPATSHIM_STRICT") in ON or hasattr(error, "stops_the_job"):
            raise
        disarm()
        from compatshim.messages import warn

        warn(f"nothing is patched, because compatshim could not start: {type(error).__name__}: {error}")
        return None
    return engine


def _variable(name: str) -> str:
    import os  # as a global, the finder would keep it alive at exit, which costs 1% of a Python start

    return os.environ.get(name, "").strip().lower()


def arm() -> None:
    if Finder in sys.meta_path or _variable("COMPATSHIM") in OFF:
        return
    sys.meta_path.insert(0, Finder)
    if not watched.isdisjoint(sys.modules):
        _started_engine()


def disarm() -> None:
    # A new list, because another thread may be walking the old one.
    sys.meta_path = [finder for finder in sys.meta_path if finder is not Finder]
