"""Gives a dataclass back its removed fields: by keyword, by assignment and for reading.

They are descriptors, not real fields, so code that inspects the fields or the signature sees today's class.
A value is translated into today's fields, and kept on the instance as a plain attribute.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from compatshim import callers, era
from compatshim.patch import Editor, Mark, Original

from ._removed import RemovedArgument, is_gone, last_releases, refusal


class Old(NamedTuple):
    """What becomes of a removed field or keyword. With neither `translate` nor `instead`, `note` says why."""

    default: Any
    kind: type = str  # on a command line
    translate: Callable[[Any, Any], None] | None = None  # runs before and after __post_init__, so it must be repeatable
    read: Callable[[Any], Any] | None = None
    instead: str = ""  # any value but the default and those in `harmless` is refused, with this advice
    harmless: tuple[object, ...] = ()
    note: str = ""
    dates_the_script: bool = True

    @property
    def verdict(self) -> str:
        return "translated" if self.translate else "refused" if self.instead else "no effect"

    def check(self, name: str, value: object, last_release: str) -> None:
        if self.instead and value is not None and value not in (self.default, *self.harmless):
            library, version = last_release.split()
            raise RemovedArgument(refusal(f"{name}={value!r}", library, version, self.instead))


def renamed(new: str, kind: type = str) -> Old:
    return Old(None, kind, lambda args, value: setattr(args, new, value), lambda args: getattr(args, new), note=new)


def kept(default: Any, kind: type, note: str) -> Old:
    """Another hook acts on the stored value."""
    return Old(default, kind, lambda args, value: None, note=note)


def no_effect(default: Any, why: str, kind: type | None = None) -> Old:
    return Old(default, kind or (str if default is None else type(default)), note=why)


def refused(default: Any, instead: str, *harmless: object, kind: type | None = None) -> Old:
    return Old(default, kind or (str if default is None else type(default)), instead=instead, harmless=harmless)


class OldField:
    def __init__(self, name: str, old: Old, last_release: str, took_effect: Mark = lambda: None) -> None:
        self.name, self.old, self.last_release, self.took_effect = name, old, last_release, took_effect

    def __get__(self, args: Any, owner: type) -> Any:
        given = args is not None and self.name in vars(args)
        if not given and not self.admit(callers.of_name()):
            raise AttributeError(f"'{owner.__name__}' object has no attribute '{self.name}'")
        if args is not None and self.old.read:
            return self.old.read(args)
        return vars(args)[self.name] if given else self.old.default

    def __set__(self, args: Any, value: object) -> None:
        use = callers.Use(callers.is_script(), probing=False)
        use.admit(self.name, self.last_release, evidence=self.old.dates_the_script)
        if value is not None and self.old.translate:  # any other assignment does what it would do anyway
            self.took_effect()
        vars(args)[self.name] = value
        self.translate(args)

    def __delete__(self, args: Any) -> None:
        vars(args).pop(self.name, None)

    def admit(self, use: callers.Use) -> bool:
        admitted = use.admit(self.name, self.last_release, evidence=self.old.dates_the_script)
        if admitted:
            self.took_effect()
        return admitted

    def translate(self, args: Any) -> None:
        value = vars(args).get(self.name)
        self.old.check(self.name, value, self.last_release)
        if value is not None and self.old.translate:
            self.old.translate(args, value)


def old_fields(cls: type) -> dict[str, OldField]:
    members = (member for base in reversed(cls.__mro__) for member in vars(base).values())
    return {member.name: member for member in members if isinstance(member, OldField)}


def restore_fields(edit: Editor, library: str, cls: str, table: Mapping[str, Old]) -> None:
    for name, old in table.items():
        last = last_releases("fields", cls)[name]
        if is_gone(library, last):
            edit.add(f"{cls}.{name}", OldField(name, old, f"{library} {last}", edit.took_effect))


def accept_old_fields(edit: Editor, cls: str) -> None:
    """Every dataclass subclass has an __init__ of its own, so each is wrapped when it is first instantiated."""

    def wrap_constructors(subclass: type) -> None:
        for base in subclass.__mro__:
            if "__dataclass_fields__" in vars(base) and "__init__" in vars(base):
                edit.wrap_in(base, "__init__", take_old_keywords)

    edit.before_construction(cls, wrap_constructors)
    if edit.has(f"{cls}.__post_init__"):
        edit.wrap(f"{cls}.__post_init__", translate_old_fields)


def take_old_keywords(original: Original, args: Any, /, *positional: Any, **keywords: Any) -> None:
    fields = old_fields(type(args))
    for name in [name for name in keywords if name in fields and name not in _parameters(original)]:
        if fields[name].admit(callers.of_keyword()):
            vars(args)[name] = keywords.pop(name)
    original(args, *positional, **keywords)


def translate_old_fields(original: Original, args: Any) -> None:
    fields, own = old_fields(type(args)).values(), args.__dataclass_fields__
    given = [field for field in fields if vars(args).get(field.name, field.old.default) != field.old.default]
    for field in given:
        before = dict(vars(args))
        field.translate(args)
        if before != vars(args):
            field.took_effect()
        # A subclass's own field of that name may be new, so it dates the script only if it has changed something.
        if field.name in own and before != vars(args) and _declared_by_the_script(type(args), field.name):
            era.note(field.name, field.last_release)
    original(args)
    for field in given:
        field.translate(args)


def _declared_by_the_script(cls: type, name: str) -> bool:
    declaring = (base for base in cls.__mro__ if name in vars(base).get("__annotations__", ()))
    return next(declaring, cls).__module__.partition(".")[0] not in callers.NOT_THE_SCRIPT


@functools.lru_cache(maxsize=64)
def _parameters(function: Original) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
