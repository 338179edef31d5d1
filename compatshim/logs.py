"""Finds the errors in a job's output, in constant memory. It never splits lines, which can be endless."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

CHUNK = 1 << 20
BEFORE, AFTER = 1 << 16, 1 << 11  # how much is kept round an error: its traceback, and its message
ERROR = re.compile(rb"E(?:rror|xception)(?=:)")
COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,32}[A-Za-z]")
NO_BREAK_SPACE = "\xa0".encode()  # in a traceback that was copied from a web page
RANK = re.compile(rb"\[(?:rank|default)?\d+\]:")
NAME_BACKWARDS = re.compile(rb"[\w.]*")


@dataclass(frozen=True)
class Error:
    text: bytes
    start: int
    line_end: int

    @property
    def message(self) -> str:
        return self.text[self.start : self.line_end].decode(errors="replace").strip()

    @property
    def continued(self) -> str:
        """With the next lines, over which some messages run."""
        return self.text[self.start : self.start + AFTER].decode(errors="replace").split("Traceback (most")[0]

    @property
    def traceback(self) -> str:
        """From the start of this rank's traceback, or else as much as was kept."""
        earliest = max(self.start - BEFORE, 0)
        line_start = max(self.text.rfind(b"\n", earliest, self.start) + 1, earliest)
        rank = RANK.search(self.text[line_start : self.start][-200:])
        first = self.text.rfind((rank[0] + b" " if rank else b"") + b"Traceback (most", earliest, self.start)
        if first < 0:
            first = max(self.text.rfind(b"Traceback (most", earliest, self.start), self.start - BEFORE // 16, 0)
        lines = self.text[first : self.start].split(b"\n")
        own = [line for line in lines if not rank or rank[0] in line or not RANK.search(line)]
        return b"\n".join(own).decode(errors="replace").replace("\\", "/")


def errors(stream: BinaryIO) -> Iterator[Error]:
    kept, searched = b"", 0
    while True:
        chunk = stream.read(CHUNK)
        # Without its zero bytes, UTF-16 of either order reads as ASCII.
        text = kept + chunk.replace(b"\0", b"").replace(b"\r", b"\n")
        if b"\x1b" in text or b"\xa0" in text:
            text = text[:searched] + COLOUR.sub(b"", text[searched:]).replace(NO_BREAK_SPACE, b" ")
        end = max(len(text) - AFTER, searched) if chunk else len(text)
        for found in ERROR.finditer(text, searched):
            if found.start() >= end:
                break
            name = NAME_BACKWARDS.match(text[max(found.start() - 80, 0) : found.start()][::-1])
            line_end = text.find(b"\n", found.end(), found.end() + AFTER)
            start = found.start() - len(name[0] if name else b"")
            yield Error(text, start, line_end if line_end >= 0 else found.end() + AFTER)
        if not chunk:
            return
        cut = max(end - BEFORE, 0)
        kept, searched = text[cut:], end - cut
