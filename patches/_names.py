"""Serves a library's removed names and modules: restored where a table or a new home has them, else refused."""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from packaging.version import Version

from compatshim import callers
from compatshim.editor import MISSING
from compatshim.patch import Editor

from ._removed import is_gone, last_releases, refusal

Source = Callable[[], object]


class OldModule(NamedTuple):
    last_release: str
    targets: tuple[str, ...] = ()  # where its names are now; a name in none of them becomes a placeholder


@dataclass(eq=False, repr=False)
class OldNames:
    library: str
    recent: str  # a script for today's defaults may use a name that lasted to this release
    restored: Mapping[str, Source]
    homes: tuple[str, ...] = ()  # modules in which a name that only moved is looked for
    modules: Mapping[str, OldModule] = field(default_factory=dict)  # by pattern; targets may refer to its groups
    replacements: Mapping[str, str] = field(default_factory=dict)  # by pattern, for the refusals
    unlisted: Mapping[str, str] = field(default_factory=dict)  # the last release of whole families, by pattern
    refused_at_import: str = ".*"  # the other dotted names become placeholders, because they are often only imported
    _placeholders: dict[str, type] = field(default_factory=dict)
    _searching: set[str] = field(default_factory=set)

    def serve(self, edit: Editor, also: tuple[str, ...]) -> None:
        edit.fall_back(self.provide)
        edit.add_finder(f"{self.library}'s removed modules", self, self.library)
        for module in also:
            edit.also(module, lambda there: there.fall_back(self.provide))

    def provide(self, module: str, name: str) -> object:
        if name.startswith("__") or name in self._searching or module.partition(".")[0] != self.library:
            return MISSING
        if self._admits_module(f"{module}.{name}"):
            return self._import(f"{module}.{name}")
        last = last_releases("names", module).get(name) or _first_match(self.unlisted, name)
        if last is None or not is_gone(self.library, last):
            return MISSING
        use = callers.of_name()
        found = self._search(name, self.homes)
        if found is MISSING and (use.probing or name.isupper() or re.match(self.refused_at_import, f"{module}.{name}")):
            raise (ImportError if use.importing else AttributeError)(self._refusal(f"{module}.{name}", last))
        if not use.admit(f"{module}.{name}", f"{self.library} {last}", evidence=Version(last) < Version(self.recent)):
            return MISSING
        return self._placeholder(f"{module}.{name}", last) if found is MISSING else found

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (self._old_module(name) and name in self._searching) and not self._admits_module(name):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = self._old_module(module.__name__)
        assert old is not None
        if not old.targets and re.match(self.refused_at_import, module.__name__):
            raise ModuleNotFoundError(self._refusal(module.__name__, old.last_release), name=module.__name__)
        targets = [importlib.import_module(target) for target in old.targets]
        for target in reversed(targets):
            vars(module).update({name: value for name, value in vars(target).items() if not name.startswith("_")})

        def look_up(name: str) -> object:
            found = MISSING if name.startswith("__") else self._search(name, old.targets)
            if found is MISSING and (name.startswith("__") or callers.of_name().probing):
                raise AttributeError(f"module '{module.__name__}' has no attribute '{name}'")
            return self._placeholder(f"{module.__name__}.{name}", old.last_release) if found is MISSING else found

        look_up.__code__ = look_up.__code__.replace(co_name="__getattr__")
        vars(module)["__getattr__"] = look_up

    def _admits_module(self, name: str) -> bool:
        old = self._old_module(name)
        return old is not None and callers.of_name().admit(name, f"{self.library} {old.last_release}")

    def _old_module(self, name: str) -> OldModule | None:
        for pattern, old in self.modules.items() if name.startswith(f"{self.library}.") else ():
            if (match := re.fullmatch(pattern, name)) and is_gone(self.library, old.last_release):
                return OldModule(old.last_release, tuple(map(match.expand, old.targets)))
        return None

    def _import(self, module: str) -> ModuleType:
        self._searching.add(module)
        try:
            return importlib.import_module(module)
        finally:
            self._searching.discard(module)

    def _search(self, name: str, homes: tuple[str, ...]) -> object:
        self._searching.add(name)
        try:
            if source := _first_match(self.restored, name):
                return source()
            return next((found for home in homes if (found := _attribute(home, name)) is not MISSING), MISSING)
        except ModuleNotFoundError:  # the new home has been removed too
            return MISSING
        finally:
            self._searching.discard(name)

    def _refusal(self, dotted: str, last: str) -> str:
        instead = _first_match(self.replacements, dotted.rpartition(".")[2]) or "It has no replacement."
        return refusal(dotted, self.library, last, instead)

    def _placeholder(self, dotted: str, last: str) -> type:
        """It can be imported, subclassed and given to isinstance. Any real use raises."""

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(self._refusal(dotted, last))

        class Removed(type):
            def __getattr__(cls, name: str) -> NoReturn:
                raise AttributeError(self._refusal(dotted, last))

        name = dotted.rpartition(".")[2]
        return self._placeholders.setdefault(dotted, Removed(name, (), {"__new__": refuse, "__doc__": ""}))


def moved(dotted: str) -> Callable[[], Any]:
    """A name's new home. One that starts with a dot is among the patches' helpers."""
    module, _, name = dotted.rpartition(".")
    return lambda: getattr(importlib.import_module(module, __package__), name)


def value(constant: object) -> Source:
    return lambda: constant


def installed(package: str) -> Source:
    return value(lambda *args, **kwargs: package in sys.modules or importlib.util.find_spec(package) is not None)


def _first_match(table: Mapping[str, Any], name: str) -> Any:
    return next((entry for pattern, entry in table.items() if re.fullmatch(pattern, name)), None)


def _attribute(module: str, name: str) -> object:
    try:
        found = getattr(importlib.import_module(module), name, MISSING)
    except ImportError:  # this release has no such home
        return MISSING
    is_a_namesake = isinstance(found, type) and found.__module__.partition(".")[0] != module.partition(".")[0]
    return MISSING if is_a_namesake else found
