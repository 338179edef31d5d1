"""NumPy 2 dropped `BUFSIZE`, which DeepSpeed imports as the size of a file's buffer.

accelerate imports DeepSpeed whenever it is installed, so this also stops scripts that never use it.
"""

from __future__ import annotations

import io
from pathlib import Path

from compatshim.patch import Editor, Patch

from .._lending import Loans

PATCH = Patch(
    summary="Import a DeepSpeed older than 0.14.4 with NumPy 2.",
    kind="crash",
    when=("deepspeed<0.14.4", "numpy>=2"),
    module="numpy",
    symptom="cannot import name 'BUFSIZE'",
    errors=("cannot import name 'BUFSIZE' from 'numpy'",),
    remedy="Upgrade to DeepSpeed 0.14.4 or later.",
    upstream=("deepspeedai/DeepSpeed#5671", "deepspeedai/DeepSpeed#5686"),
)

LOANS = Loans(("deepspeed",), {"numpy.BUFSIZE": lambda: io.DEFAULT_BUFFER_SIZE})


def apply(edit: Editor) -> None:
    LOANS.offer(edit)


def reproduce(device: str, folder: Path) -> None:
    import numpy
    from deepspeed.autotuning import scheduler

    if PATCH.in_range:
        assert scheduler.BUFSIZE == 8192, "not the value that NumPy 1 had"
        assert not hasattr(numpy, "BUFSIZE"), "a probe takes NumPy 2 for NumPy 1"
