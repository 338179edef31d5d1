"""How far a run's weights are from the right ones."""

from __future__ import annotations

from dataclasses import dataclass

UPDATE_TOLERANCE = 1e-3  # a share of the update: sums in another order round differently
RESUME_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Measurement:
    ratio: float | None = None  # the size of the run's update over the right one's; None if the run raised
    error: float | None = None  # the distance between them, over the right one's size
    fault: str = ""

    @property
    def right(self) -> bool:
        return not self.fault

    def require(self) -> None:
        assert self.right, self.fault
