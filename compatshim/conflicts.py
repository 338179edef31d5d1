"""Pairs of releases that no patch makes work, and the line that cures each."""

from __future__ import annotations

from typing import NamedTuple

from compatshim import versions
from compatshim.messages import warn


class Conflict(NamedTuple):
    user: str  # the message comes when this library is imported
    used: str
    cause: str
    cure: str  # a requirement

    @property
    def libraries(self) -> list[str]:
        return versions.libraries_in([self.user, self.used])

    def message(self) -> str:
        pair = " and ".join(f"{name} {found.version}" for name in self.libraries if (found := versions.find(name)))
        return f'{pair} don\'t work together: {self.cause}. Run: pip install "{self.cure}"'


TOO_OLD = "this transformers can't use so old a torch"
NO_DTENSOR = "its models import torch.distributed.tensor, which this torch keeps elsewhere"
# For each pair of libraries, only the first row that holds is told.
CONFLICTS = (
    Conflict("transformers>=5.20", "torch<2.6", TOO_OLD, "torch>=2.6"),
    Conflict("transformers>=5.15", "torch<2.5", TOO_OLD, "torch>=2.6"),
    Conflict("transformers>=5.1", "torch<2.4", TOO_OLD, "torch>=2.6"),
    Conflict("transformers>=4.56", "torch<2.2", TOO_OLD, "torch>=2.6"),
    Conflict("transformers>=4.52", "torch<2.1", TOO_OLD, "torch>=2.6"),
    Conflict("transformers==5.9.*", "torch<2.5", NO_DTENSOR, "torch>=2.6"),
    Conflict("transformers==5.14.*", "torch<2.5", NO_DTENSOR, "torch>=2.6"),
    Conflict(
        "transformers>=4.52",
        "torch<2.6",
        "Trainer will refuse to resume its own checkpoints, because this torch.load is unsafe (CVE-2025-32434)",
        "torch>=2.6",
    ),
    Conflict(
        "transformers>=5.0,<5.13",
        "kernels>=0.15",
        "its models name their kernels without the version that this kernels demands",
        "transformers>=5.13",
    ),
    Conflict(
        "deepspeed>=0.19.6,<0.19.8",
        "torch<2.4",
        "DeepSpeed's import looks up operators that this torch can't register",
        "deepspeed>=0.19.8",
    ),
    Conflict(
        "deepspeed<0.18.6",
        "torch>=2.16",
        "DeepSpeed's import calls torch.jit.script, which this torch has dropped",
        "deepspeed>=0.18.6",
    ),
)


def present(library: str | None = None) -> list[Conflict]:
    """The conflicts among the installed releases; with `library`, those that its import should tell."""
    found: dict[tuple[str, ...], Conflict] = {}
    for conflict in CONFLICTS:
        if library in (None, conflict.libraries[0]) and versions.refusal([conflict.user, conflict.used]) is None:
            found.setdefault(tuple(conflict.libraries), conflict)
    return list(found.values())


def announce(library: str) -> None:
    """Only a message: a script that stays clear of the broken part runs without compatshim, so it must with it."""
    for conflict in present(library):
        warn(conflict.message())
