"""All that a patch file needs from the engine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from compatshim import versions
from compatshim.editor import Editor
from compatshim.effects import Mark, announcer, marker
from compatshim.era import OldDefault
from compatshim.wrapping import Original

__all__ = ["Editor", "Mark", "NotNeeded", "OldDefault", "Original", "Patch", "announcer", "marker"]

Kind = Literal["crash", "silent", "guard", "legacy", "opt-in"]


class NotNeeded(Exception):
    """Raised by `apply` when a probe shows that the fault is absent, although the versions are in range."""


@dataclass(frozen=True)
class Patch:
    """A patch's declaration. It is read without running the file, so every value must be a literal."""

    summary: str
    kind: Kind
    when: tuple[str, ...]  # requirements that must all hold; one may join alternatives with " or "
    module: str  # `apply` runs when this module has been imported
    symptom: str | tuple[str, ...]  # the reproducer's error without the patch holds one of these
    remedy: str  # how to stop needing the patch
    errors: tuple[str, ...] = ()  # for `explain`: the patterns of the errors that it answers; see signatures.py
    upstream: tuple[str, ...] = ()  # the threads on GitHub that report, cause or fix the fault, as "owner/repo#123"
    also: tuple[str, ...] = ()  # the modules named in `edit.also`: each must be watched before its import starts
    written_for: str = ""  # old arithmetic waits until the script is declared to be for these releases
    cost: str = ""  # any collective, memory or noise that the patch adds
    needs: tuple[str, ...] = ()  # what the reproducer requires besides `when`
    ranks: int = 0  # processes in the reproducer's group; 0 runs it with no group
    harness: Literal["", "fsdp", "deepspeed", "cuda_driver"] = ""  # what lets the reproducer run on a CPU

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise ValueError(f"unknown kind '{self.kind}'")

    @property
    def in_range(self) -> bool:
        """A reproducer must pass where the fault is absent, so it checks the patch's own conduct only if this holds."""
        return versions.refusal(self.when) is None

    @property
    def links(self) -> list[str]:
        return [f"https://github.com/{thread.replace('#', '/issues/')}" for thread in self.upstream]

    @property
    def symptoms(self) -> tuple[str, ...]:
        return (self.symptom,) if isinstance(self.symptom, str) else self.symptom
