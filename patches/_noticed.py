"""A table of constants that marks its patch when the library reads it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from compatshim.patch import Mark


def noticed(names: Iterable[str], took_effect: Mark) -> tuple[str, ...]:
    class Noticed(tuple[str, ...]):
        def __iter__(self) -> Iterator[str]:
            took_effect()
            return super().__iter__()

        def __contains__(self, name: object) -> bool:
            took_effect()
            return super().__contains__(name)

    return Noticed(names)
