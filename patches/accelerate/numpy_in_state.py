"""From torch 2.6 or accelerate 1.1, a load refuses NumPy's values unless they are allowed by name.

The RNG file holds some. `load_state` swallows the error, and goes on with generators that are not restored: up to
accelerate 1.0, and on any release if the other major version of NumPy wrote the file. A rate that NumPy computed is
refused too. Arrays and scalars of numbers are allowed while the state loads. Every other object is still refused.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer, marker
from compatshim.versions import holds

from .._unpickling import holds_refused_numpy, numpy_allowed

PATCH = Patch(
    summary="Restore the generators in load_state, from either NumPy.",
    kind="silent",
    when=("accelerate>=0.21", "torch>=2.4", "torch>=2.6 or accelerate>=1.1"),
    module="accelerate.checkpointing",
    symptom=("times the uninterrupted run's", "Weights only load failed", "KeyError: 'step'"),
    errors=("accelerate/checkpointing.py >> Weights only load failed",),
    remedy="Resume with accelerate 1.1 or later and the NumPy that wrote the state.",
    needs=("transformers",),
)

say = announcer(__name__)
took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("load_accelerator_state", allow_numpy)


def allow_numpy(original: Original, *args: Any, **kwargs: Any) -> Any:
    if holds("accelerate<1.1"):
        say("with this torch, load_state would leave the random generators as they are; they are now restored.")
    if holds_refused_numpy(args[0] if args else kwargs["input_dir"], allows_rng_array=holds("accelerate>=1.1")):
        took_effect()
    with numpy_allowed():
        return original(*args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    import numpy

    from compatshim.proof import oracle, resumes, tampering

    resumes.accelerate_resume(device, folder, tampering.as_the_other_numpy).require()
    resumes.accelerate_resume(device, folder, cosine=numpy.cos).require()
    if PATCH.in_range:
        with oracle.stopped("Weights only load failed"):
            resumes.accelerate_resume(device, folder, lambda at: tampering.add_object(at / "optimizer.bin"))
