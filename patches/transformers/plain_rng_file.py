"""transformers 4.51 reads its RNG file with `weights_only=True`, and lets NumPy's array through only from torch 2.6.

The array is written as a list, which the restricted loader reads and NumPy takes just the same. The loader is left as
it is, so a checkpoint that was written without compatshim still needs a later torch. From torch 2.4,
`transformers.numpy_in_checkpoint` lets the array through instead.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed

PATCH = Patch(
    summary="Write checkpoints that transformers 4.51 can resume before torch 2.4.",
    kind="crash",
    when=("transformers==4.51.*", "torch<2.4"),
    module="transformers.trainer",
    symptom="Weights only load failed",
    errors=("_load_rng_state >> Weights only load failed",),
    remedy="Upgrade to torch 2.6 or later.",
    needs=("accelerate", "peft", "transformers<4.52 or torch>=2.6"),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._save_rng_state", save_plain_values)


def save_plain_values(original: Original, *args: Any, **kwargs: Any) -> None:
    random = sys.modules["numpy"].random
    state = random.get_state()
    if isinstance(state, tuple):  # any generator but the default one gives a dict
        took_effect()
        state = (state[0], state[1].tolist(), *state[2:])
    with shadowed(random, "get_state", lambda: state):
        original(*args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    import numpy

    from compatshim.proof import workloads

    workloads.check("trainer", device, folder)
    trainer = workloads.trainer("trainer", device, folder)
    numpy.random.standard_normal()  # leaves a second value cached
    trainer._save_rng_state(str(folder))
    drawn = numpy.random.standard_normal(3).tolist()
    trainer._load_rng_state(str(folder))
    assert numpy.random.standard_normal(3).tolist() == drawn, "NumPy resumes with other numbers"
