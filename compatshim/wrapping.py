"""Puts a hook round a function, as a real function: torch.compile, pickle and deepcopy all trip over proxies."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

Original = Callable[..., Any]
Hook = Callable[..., Any]  # hook(original, *args, **kwargs); for a method, args[0] is self

_retired: dict[int, Layer] = {}  # by the id of the installed object, which the layer keeps alive


class Layer:
    """One hook round one attribute. Once retired it passes calls through, wherever it is still referenced."""

    def __init__(self, hook: Hook, owner: object, name: str) -> None:
        self.hook: Hook | None = hook
        self.owner, self.name = owner, name

    def around(self, original: Any) -> Any:
        """What to install in its place."""
        self.original = original
        if isinstance(original, (staticmethod, classmethod)):
            self.installed: Any = type(original)(self._function(original.__func__))
        elif type(original) is property and original.fget is not None:
            self.installed = original.getter(self._function(original.fget))
        elif callable(original) and not isinstance(original, type):
            self.installed = self._function(original)
        else:
            raise TypeError(f"{self.name} is a {type(original).__name__}, not a function, method or property")
        return self.installed

    def _function(self, inner: Original) -> Original:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.hook is None:
                return inner(*args, **kwargs)
            return self.hook(inner, *args, **kwargs)

        # torch.compile counts recompilations for each code object.
        wrapper.__code__ = wrapper.__code__.replace(co_name=self.name)
        functools.update_wrapper(wrapper, inner)
        if self.name == "forward":  # accelerate's unwrap_model strips every __wrapped__ from it
            vars(wrapper)["__signature__"] = inspect.signature(inner)
            del vars(wrapper)["__wrapped__"]
        return wrapper

    def retire(self) -> None:
        self.hook = None
        _retired[id(self.installed)] = self
        current = vars(self.owner).get(self.name)
        restored = without_retired_layers(current)
        if any(vars(base).get(self.name) is restored for base in getattr(self.owner, "__mro__", ())[1:]):
            delattr(self.owner, self.name)
        elif restored is not current:
            setattr(self.owner, self.name, restored)


class Construction:
    """A `__new__` that only gives notice. It stays for good, because Python can't take a `__new__` back."""

    def __init__(self, cls: type[Any]) -> None:
        self.cls = cls
        self.callbacks: list[Callable[[type], None]] = []

    def __get__(self, instance: object, owner: type[Any]) -> Original:
        def new(cls: type[Any], /, *args: Any, **kwargs: Any) -> Any:
            for callback in self.callbacks:
                callback(cls)
            inherited = super(self.cls, cls).__new__
            return inherited(cls) if inherited is object.__new__ else inherited(cls, *args, **kwargs)

        vars(new)["__wrapped__"] = owner.__init__  # inspect.signature(cls) reads __new__ first
        return new


def without_retired_layers(value: Any) -> Any:
    while id(value) in _retired:
        value = _retired[id(value)].original
    return value


def rebind(old: object, new: object, only: str = "") -> None:
    """Reach the names that `from module import name` has bound already."""
    for module in list(sys.modules.values()):
        try:
            names = object.__getattribute__(module, "__dict__")  # getattr, and even vars, wakes lazy modules
        except AttributeError:
            continue
        if isinstance(names, dict) and (only or id(old) in map(id, list(names.values()))):
            for name in [only] if only else list(names):
                if name in names and names[name] is old:
                    names[name] = new
