"""What the commands share: one-line errors and aligned tables."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Callable, Sequence

WIDTH = 100

AddParser = Callable[..., argparse.ArgumentParser]


class CommandError(Exception):
    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align the columns, and wrap the last so that every line fits WIDTH."""
    widths = [max(len(row[column]) for row in rows) + 2 for column in range(len(rows[0]) - 1)]
    lines = []
    for *cells, last in rows:
        lead = "".join(cell.ljust(width) for cell, width in zip(cells, widths))
        for text in textwrap.wrap(last, max(WIDTH - len(lead), 20), break_on_hyphens=False) or [""]:
            lines.append((lead + text).rstrip())
            lead = " " * len(lead)
    return "\n".join(lines)
