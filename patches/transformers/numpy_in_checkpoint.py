"""From torch 2.6 or transformers 4.51, a resume refuses NumPy's values unless they are allowed by name.

Trainer's RNG file holds a NumPy array, which it allows only from 4.47, and only under the name that the installed NumPy
uses: a checkpoint written with NumPy 1 is refused under NumPy 2. A rate that NumPy computed is refused on any release.
Arrays and scalars of numbers are allowed while those files load. Every other object is still refused.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker
from compatshim.versions import holds

from .._unpickling import holds_refused_numpy, numpy_allowed

PATCH = Patch(
    summary="Resume Trainer checkpoints that hold NumPy numbers, from either NumPy.",
    kind="crash",
    when=("transformers>=4.30", "torch>=2.4", "torch>=2.6 or transformers>=4.51"),
    module="transformers.trainer",
    symptom="Weights only load failed",
    errors=("transformers/trainer.py >> Weights only load failed",),
    remedy="Resume with transformers 4.47 or later and the NumPy that wrote the checkpoint.",
    upstream=("huggingface/transformers#40500",),
    needs=("accelerate", "torch>=2.4 or transformers<4.51"),  # otherwise, see transformers.plain_rng_file
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._load_rng_state", allow_numpy)
    edit.wrap("Trainer._load_optimizer_and_scheduler", allow_numpy)


def allow_numpy(original: Original, trainer: Any, checkpoint: str | None) -> Any:
    allows_rng_array = holds("transformers>=4.47") and holds("torch>=2.6")
    if checkpoint is not None and holds_refused_numpy(checkpoint, allows_rng_array=allows_rng_array):
        took_effect()
    with numpy_allowed():
        return original(trainer, checkpoint)


def reproduce(device: str, folder: Path) -> None:
    import numpy
    import torch

    from compatshim.proof import oracle, resumes, tampering

    allowed = set(torch.serialization.get_safe_globals()) if PATCH.in_range else None
    settings: dict[str, Any] = {"stops": [1], "max_steps": 2, "learning_rate": numpy.float64(0.01)}
    resumes.trainer_resume(device, folder, tamper=tampering.as_the_other_numpy, **settings).require()
    if not PATCH.in_range:
        return
    with oracle.stopped("Weights only load failed"):
        resumes.trainer_resume(device, folder, tamper=lambda at: tampering.add_object(at / "rng_state.pth"), **settings)
    assert set(torch.serialization.get_safe_globals()) == allowed, "the allow-list outlived the load"
