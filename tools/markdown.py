"""What the generated pages have in common."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def filled(page: Path, sections: dict[str, str]) -> str:
    """The page's text, with each section between its `<!-- generated: name -->` and `<!-- end -->`."""
    return GENERATED.sub(lambda found: found[1] + sections[found[2]] + found[3], page.read_text(encoding="utf-8"))
