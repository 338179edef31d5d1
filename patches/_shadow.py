from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def shadowed(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace one object's method for the length of a call, past any __setattr__, and leave no trace to be pickled."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = replacement
    try:
        yield
    finally:
        del own[name]
        own.update(before)
