"""Gates each patch, applies it when its module is imported, and records the outcome."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from compatshim import catalog, conflicts, effects, era, settings, trigger, versions
from compatshim.catalog import Gate
from compatshim.editor import Editor, Journal
from compatshim.messages import warn
from compatshim.patch import NotNeeded
from compatshim.versions import Refusal

APPLIED = ("active", "late")


class PatchError(RuntimeError):
    """A patch failed to apply, in strict mode."""


class Entry:
    """One patch in this process. Its state stays empty until its module has been imported."""

    def __init__(self, patch_id: str, path: Path) -> None:
        self.id, self.path = patch_id, path
        self.gate: Gate | None = None
        self.state = self.reason = ""
        self.journal = Journal()


class Registry:
    def __init__(self, chosen: settings.Settings) -> None:
        self.settings = chosen
        self._awaiting_their_turn: list[str] = []
        era.declare(chosen.written_for)
        self.entries = [self._entry(patch_id, path) for patch_id, path in catalog.files().items()]
        chosen.warn_of_unknown_ids(entry.id for entry in self.entries)
        self._by_module: dict[str, list[Entry]] = {}
        for entry in self.entries:
            for name in {entry.gate.module, *entry.gate.also} if entry.gate else ():
                self._by_module.setdefault(name, []).append(entry)
        trigger.watched.update(self._by_module)

    def _entry(self, patch_id: str, path: Path) -> Entry:
        entry = Entry(patch_id, path)
        try:
            entry.gate = catalog.gate(path)
        except Exception as error:
            self._fail(entry, error)
        return entry

    def catch_up(self) -> None:
        """Patch what is imported already, a module at a time, so that wrappers nest as they would have at the time."""
        self._awaiting_their_turn = _in_order_of_import(trigger.watched)
        try:
            while self._awaiting_their_turn:
                self._catch_up_with(self._awaiting_their_turn.pop(0))
        finally:
            self._awaiting_their_turn = []

    def _catch_up_with(self, name: str) -> None:
        if self.settings.on and name in trigger.LIBRARIES:
            conflicts.announce(name)
        for entry in self._by_module.get(name, ()):
            if entry.gate and entry.gate.module == name:
                if not entry.state:
                    self._apply(entry, entry.gate, late=True)
            elif name in entry.journal.followups:
                self._attempt(entry, name, entry.journal.followups[name], late=True)

    def module_loaded(self, name: str) -> None:
        for entry in self._by_module.get(name, ()):
            if entry.gate and entry.gate.module == name and entry.state != "failed":
                self._apply(entry, entry.gate, late=False)
            elif name in entry.journal.followups:
                self._attempt(entry, name, entry.journal.followups[name], late=False)

    def refusal(self, patch_id: str, gate: Gate) -> Refusal | None:
        if not self.settings.on:
            return Refusal("off", "compatshim is switched off")
        if settings.matches(patch_id, self.settings.disable):
            return Refusal("disabled", "matched by COMPATSHIM_DISABLE or activate(disable=...)")
        out_of_range = versions.refusal(gate.when)
        if out_of_range or gate.on_by_default or settings.matches(patch_id, self.settings.enable):
            return out_of_range
        if gate.written_for:
            way = f"set COMPATSHIM_WRITTEN_FOR to a version in {gate.written_for}, or COMPATSHIM_ENABLE={patch_id}"
            return None if era.declared(gate.written_for) else Refusal("opt-in", way)
        return Refusal("opt-in", f"set COMPATSHIM_ENABLE={patch_id}")

    def _apply(self, entry: Entry, gate: Gate, *, late: bool) -> None:
        def gate_and_apply(edit: Editor) -> None:
            refusal = self.refusal(entry.id, gate)
            if refusal is None:
                entry.state = "late" if late else "active"
                entry.reason = _found(gate) + (f"; applied after {gate.module} was imported" if late else "")
                catalog.load(entry.id).apply(edit)
                return
            entry.state, entry.reason = refusal.state, refusal.reason
            if refusal.state == "unknown version":
                warn(f"{refusal.reason}, so the patches that depend on it are left out.")

        self._attempt(entry, gate.module, gate_and_apply, late=late)

    def _attempt(self, entry: Entry, module_name: str, apply: Callable[[Editor], None], *, late: bool) -> None:
        known = set(entry.journal.followups)
        try:
            apply(Editor(sys.modules[module_name], entry.journal, late=late, patch_id=entry.id))
            if undeclared := entry.journal.followups.keys() - set(entry.gate.also if entry.gate else ()):
                raise ValueError(f"{min(undeclared)} is missing from the declaration's `also`")
        except NotNeeded as veto:
            entry.journal.undo()
            entry.state, entry.reason = "not needed", str(veto)
        except Exception as error:  # an error here would break the library's import for good
            self._fail(entry, error)
        for name in _in_order_of_import(entry.journal.followups.keys() - known):
            if entry.state in APPLIED and name not in self._awaiting_their_turn:
                self._attempt(entry, name, entry.journal.followups[name], late=True)

    def _fail(self, entry: Entry, error: Exception) -> None:
        entry.journal.undo()
        entry.state, entry.reason = "failed", _one_line(error)
        if self.settings.strict:
            raise PatchError(f"compatshim: {entry.id} failed to apply: {entry.reason}") from error
        warn(f"{entry.id} failed to apply and was rolled back: {entry.reason}")

    def undo(self) -> None:
        for entry in reversed(self.entries):
            entry.journal.undo()

    def describe(self, entry: Entry) -> dict[str, Any]:
        state, reason, patch = entry.state, entry.reason, None
        try:
            patch = catalog.declaration(entry.path)
        except Exception as error:
            state, reason = "failed", _one_line(error)
        if entry.gate and not state:
            refusal = self.refusal(entry.id, entry.gate)
            state, reason = (refusal.state, refusal.reason) if refusal else ("ready", _found(entry.gate))
        declared = {name: getattr(patch, name, None) for name in ("kind", "summary", "remedy", "cost")}
        seen = {"changes": list(entry.journal.changes), "took_effect": entry.id in effects.marked}
        return {"id": entry.id, "state": state, "reason": reason, **declared, **seen}


_current: dict[str, Registry] = {}  # a dict, because setdefault settles a race between threads without a lock


def start() -> Registry:
    """The registry of this process, made on first use."""
    if "registry" not in _current:
        made = Registry(settings.read())
        if _current.setdefault("registry", made) is made:
            made.catch_up()
    return _current["registry"]


def library_loading(name: str) -> None:
    """Before the library runs, because a conflict may stop its import."""
    if start().settings.on:
        conflicts.announce(name)


def module_loaded(name: str) -> None:
    if name in sys.modules:  # not so for a private copy that someone executes by hand
        start().module_loaded(name)


def activate(
    *,
    enable: Iterable[str] | str = (),
    disable: Iterable[str] | str = (),
    strict: bool | None = None,
    written_for: str | Path | None = None,
) -> None:
    """Turn patching on. `enable` and `disable` take ids or patterns, and add to the COMPATSHIM_* variables."""
    _switch_to(settings.read(enable, disable, strict, written_for))
    trigger.arm()


def deactivate() -> None:
    """Undo every patch, and apply no more until `activate()`."""
    trigger.disarm()
    _switch_to(settings.Settings(on=False, enable=(), disable=(), strict=False))


def status() -> dict[str, Any]:
    """The installed versions and each patch's state in this process, as `compatshim report --json` gives them."""
    registry = start()
    found = {library: versions.find(library) for library in trigger.LIBRARIES}
    return {
        "libraries": {library: installed and installed.version for library, installed in found.items()},
        "problems": {
            library: installed.problem for library, installed in found.items() if installed and installed.problem
        },
        "newer_than_tested": {
            library: newest
            for library, newest in versions.NEWEST_TESTED.items()
            if versions.holds(f"{library}>{newest}")
        },
        "written_for": dict(registry.settings.written_for),
        "conflicts": [conflict.message() for conflict in conflicts.present()],
        "patches": [registry.describe(entry) for entry in registry.entries],
    }


def _switch_to(chosen: settings.Settings) -> None:
    previous = _current.get("registry")
    if previous is not None and previous.settings == chosen:
        return
    registry = Registry(chosen)
    if previous is not None:
        previous.undo()
    _current["registry"] = registry
    registry.catch_up()


def _in_order_of_import(names: set[str]) -> list[str]:
    """Those of `names` that are imported, in the order in which their imports ended."""
    finished = set(filter(_finished, names))
    return [name for name in list(sys.modules) if name in finished] if len(finished) > 1 else list(finished)


def _finished(module_name: str) -> bool:
    module = sys.modules.get(module_name)
    return module is not None and not getattr(getattr(module, "__spec__", None), "_initializing", False)


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def _found(gate: Gate) -> str:
    found = ((library, versions.find(library)) for library in versions.libraries_in(gate.when))
    return ", ".join(f"{library} {installed.version}" for library, installed in found if installed)
