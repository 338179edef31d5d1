"""Makes and records every change of one patch, so that it can be reported and undone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import wrapt

from compatshim import effects, era, finders
from compatshim.wrapping import Construction, Hook, Layer, Original, rebind, without_retired_layers

# torch.jit.script and torch.compile run a wrapper in these twice, or not at all.
UNPATCHABLE = ("torch.nn.functional", "torch.utils.checkpoint")
MISSING = object()


class Journal:
    """One patch's changes, in every module that it touches. A change that is not a wrapper starts with "+"."""

    def __init__(self) -> None:
        self.changes: list[str] = []
        self.followups: dict[str, Callable[[Editor], None]] = {}
        self.wrapped_methods: set[tuple[type, str, object]] = set()
        self._undo_steps: list[Callable[[], object]] = []

    def record(self, change: str, undo: Callable[[], object]) -> None:
        if change not in self.changes:
            self.changes.append(change)
        self.on_undo(undo)

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo_steps.append(step)

    def undo(self) -> None:
        while self._undo_steps:
            self._undo_steps.pop()()
        self.changes.clear()
        self.followups.clear()
        self.wrapped_methods.clear()


class Editor:
    """Changes one module. Paths such as "Trainer.train" start from that module."""

    def __init__(self, module: ModuleType, journal: Journal, *, late: bool = False, patch_id: str = "") -> None:
        self.module = module
        self._journal = journal
        self._late = late
        # For a helper, which doesn't know the patch that it serves. A method would keep the module alive.
        self.took_effect: effects.Mark = lambda: effects.mark(patch_id) if patch_id else None

    def has(self, path: str) -> bool:
        found: object = self.module
        for name in path.split("."):
            found = getattr(found, name, None)
        return found is not None

    def wrap(self, path: str, hook: Hook) -> None:
        """Route calls of a function, method or property through `hook(original, *args, **kwargs)`."""
        if self.module.__name__ in UNPATCHABLE:
            raise ValueError(f"{self.module.__name__} can't be patched: compiled code would not run the patch once")
        owner, name, _ = wrapt.resolve_path(self.module, path)
        if isinstance(owner, type):
            self._wrap_method(owner, name, hook)
        else:
            self._wrap_function(owner, name, hook)

    def add(self, path: str, value: object) -> None:
        """Give a module or class an attribute that it lacks. One that is there is left alone."""
        *parents, name = path.split(".")
        owner = functools.reduce(getattr, parents, self.module)
        namespaces = owner.__mro__ if isinstance(owner, type) else (owner,)
        if not any(name in vars(namespace) for namespace in namespaces):
            setattr(owner, name, value)
            self._journal.record(f"+{self.module.__name__}.{path}", lambda: delattr(owner, name))

    def replace(self, path: str, value: object) -> None:
        """Put `value` in place of a class's descriptor, or of a module's table. Functions are wrapped instead."""
        *parents, name = path.split(".")
        owner = functools.reduce(getattr, parents, self.module)
        previous = vars(owner)[name]
        setattr(owner, name, value)
        change = f"+{self.module.__name__}.{path}"
        self._journal.record(change, lambda: setattr(owner, name, previous))
        if owner is self.module:
            if self._late:
                rebind(previous, value, only=name)  # `previous` may be as common as None
            self._journal.record(change, lambda: rebind(value, previous))

    def also(self, module_name: str, apply: Callable[[Editor], None]) -> None:
        """Continue the patch in another module, once that is imported. A failure there undoes the whole patch."""
        self._journal.followups.setdefault(module_name, apply)

    def alias_module(self, name: str, target: str) -> None:
        """Make the removed module `name` importable, with the contents of `target`."""
        self.add_finder(name, finders.AliasFinder(name, target))

    def add_finder(self, name: str, finder: Any, package: str = "") -> None:
        """Let `finder` answer for the missing module `name`, or for any that `package` lacks."""
        self._journal.record(f"+{name}", finders.add(package or name.partition(".")[0], finder, self.took_effect))

    def fall_back(self, provide: Callable[[str, str], object]) -> None:
        """Ask `provide(module_name, name)` for the names that the module lacks. It returns MISSING to decline.

        On a lazy package, which replaces itself, this goes on the class, and so covers the library's other lazy ones.
        Nothing may hold the replaced one: transformers' has a table of every model.
        """
        module_name, took_effect = self.module.__name__, self.took_effect

        def look_up(original: Original, *args: Any) -> Any:
            try:
                return original(*args)
            except AttributeError as error:
                absent = error
            found = provide(args[0].__name__ if lazy else module_name, args[-1])
            if found is MISSING:
                raise absent
            took_effect()
            return found

        def nothing(name: str) -> None:
            raise AttributeError(f"module '{module_name}' has no attribute '{name}'")

        lazy = type(self.module) is not ModuleType
        if lazy:
            self._wrap_method(type(self.module), "__getattr__", look_up, provide)
        else:
            self.add("__getattr__", nothing)
            self._install(self.module, "__getattr__", look_up, f"{module_name}.__getattr__")

    def wrap_in(self, cls: type, name: str, hook: Hook) -> None:
        """Like `wrap`, for a class that is met later, such as a script's subclass."""
        self._wrap_method(cls, name, hook)

    def before_construction(self, path: str, callback: Callable[[type], None]) -> None:
        """Call `callback(cls)` whenever the class or a subclass is about to be instantiated."""
        cls = wrapt.resolve_path(self.module, path)[2]
        if not isinstance(vars(cls).get("__new__"), Construction):
            cls.__new__ = Construction(cls)
        callbacks = vars(cls)["__new__"].callbacks
        callbacks.append(callback)
        self._journal.record(f"+{self.module.__name__}.{path}.__new__", lambda: callbacks.remove(callback))

    def old_default(self, default: era.OldDefault) -> None:
        """Enter a default in the one line that an old script gets, and have it catch up when the evidence comes."""
        if default not in era.defaults:
            era.defaults[default] = self.took_effect
            self._journal.record(f"+{default.description}", lambda: era.defaults.pop(default))

    def wrap_once_old(self, path: str, hook: Hook) -> None:
        """Wrap when the script is known to be old, so that other scripts don't pay for it at each step."""
        wrap = functools.partial(self.wrap, path, hook)
        if era.is_old():
            wrap()
        else:
            wrapt.resolve_path(self.module, path)  # a missing name fails now, while the patch can be rolled back
            era.awaiting_evidence.append(wrap)
            self._journal.on_undo(lambda: era.awaiting_evidence.remove(wrap) if wrap in era.awaiting_evidence else None)

    def _wrap_method(self, cls: type, name: str, hook: Hook, identity: object = None) -> None:
        wrapping = (cls, name, identity or getattr(hook, "__code__", hook))
        if wrapping not in self._journal.wrapped_methods:  # a reload may leave the class as it was
            self._journal.wrapped_methods.add(wrapping)
            self._install(cls, name, hook, f"{cls.__module__}.{cls.__qualname__}.{name}")

    def _wrap_function(self, module: ModuleType, name: str, hook: Hook) -> None:
        change = f"{module.__name__}.{name}"
        layer = self._install(module, name, hook, change)
        if getattr(layer.original, "__module__", None) != module.__name__:
            return  # an imported name: the patch asked for this module's calls only
        if self._late:
            rebind(layer.original, layer.installed)
        self._journal.record(change, lambda: rebind(layer.installed, without_retired_layers(layer.original)))

    def _install(self, owner: Any, name: str, hook: Hook, change: str) -> Layer:
        layer = Layer(hook, owner, name)
        wrapt.wrap_object(owner, name, layer.around)
        self._journal.record(change, layer.retire)
        return layer


def with_subclasses(cls: type[Any]) -> Iterator[type[Any]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from with_subclasses(subclass)
