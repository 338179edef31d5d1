"""Trainer saves one RNG file for each rank, under another name for a single process, and with GPU states only on a GPU.

A rank that finds no file of its name silently starts from the seed again, and replays the random numbers of step 0.
Up to 4.48, a file without GPU states raises KeyError on a GPU.
"""

from __future__ import annotations

import pickle
import shutil
import tempfile
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer, marker

PATCH = Patch(
    summary="Restore Trainer's RNG state on another number of processes, or from a CPU run.",
    kind="silent",
    when=("transformers>=4.29", "torch"),
    module="transformers.trainer",
    symptom="does not continue from the saved",
    remedy="Resume on the hardware that wrote the checkpoint.",
    needs=("accelerate",),
    harness="cuda_driver",
)

say = announcer(__name__)
took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._load_rng_state", load_nearest_file)


def load_nearest_file(original: Original, trainer: Any, checkpoint: str | None) -> None:
    if checkpoint is None:
        return
    rank, saved = trainer.args.process_index, saved_files(Path(checkpoint))
    expected = f"rng_state_{rank}.pth" if trainer.args.world_size > 1 else "rng_state.pth"
    if saved and len(saved) != trainer.args.world_size and not trainer.args.save_on_each_node:
        say(
            f"the checkpoint has RNG states of {len(saved)} processes and this run has {trainer.args.world_size}; "
            "each takes the nearest. The run resumes, but not with the same random numbers."
        )
    if not saved or Path(checkpoint, expected).is_file():
        load_without_gpu_state(original, trainer, checkpoint)
        return
    took_effect()
    with tempfile.TemporaryDirectory() as renamed:  # Trainer's own loader reads it, with its own safety checks
        nearest = saved[rank % len(saved)]
        shutil.copyfile(nearest, Path(renamed, expected))
        try:
            load_without_gpu_state(original, trainer, renamed)
        except pickle.UnpicklingError:  # Trainer would not have opened this file, so it must not end the run
            say(f"torch refuses to load {nearest}, so the RNG state starts from the seed.")


def saved_files(checkpoint: Path) -> list[Path]:
    by_rank = sorted(checkpoint.glob("rng_state_[0-9]*.pth"), key=lambda path: (len(path.name), path.name))
    return by_rank or list(checkpoint.glob("rng_state.pth"))


def load_without_gpu_state(original: Original, trainer: Any, folder: str) -> None:
    try:
        original(trainer, folder)
    except KeyError as error:  # the GPU's turn comes last, so the other generators are restored by now
        if error.args != ("cuda",):
            raise
        say("the checkpoint was written without a GPU, so the GPU's RNG starts from the seed.")


def reproduce(device: str, folder: Path) -> None:
    import random
    from unittest import mock

    import numpy
    import torch
    from transformers import TrainerCallback

    from compatshim.proof import models, rng
    from compatshim.proof.oracle import each
    from compatshim.proof.reentry import InOrderTrainer
    from compatshim.proof.setups import Setup

    draws: list[tuple[float, float]] = []
    states: dict[str, Any] = {}

    class Draw(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            draws.append((random.random(), torch.rand(1).item()))
            if not states:  # what the first checkpoint holds
                states.update(python=random.getstate(), numpy=numpy.random.get_state(), cpu=torch.get_rng_state())

    class AsOnGpus(InOrderTrainer):
        """Trainer takes the branch of a distributed GPU run while it handles RNG states."""

        def _load_rng_state(self, checkpoint: str) -> None:
            mode = type(self.args.parallel_mode).DISTRIBUTED
            with (
                mock.patch("torch.cuda.is_available", lambda: True),
                mock.patch.object(type(self.args), "parallel_mode", mode),
            ):
                super()._load_rng_state(checkpoint)

    def train(resume: Path | None = None) -> None:
        trainer = AsOnGpus(
            models.llama(), Setup("ddp").arguments(device, folder, max_steps=2, save_strategy="steps", save_steps=1)
        )
        trainer.add_callback(Draw)
        trainer.train(resume_from_checkpoint=resume and str(resume))

    train()
    checkpoint, uninterrupted = folder / "checkpoint-1", draws[-1]
    many = [rng.state(100 + gpu) for gpu in range(torch.cuda.device_count() + 1)]
    for name, gpu_states in each(("rng_state_0.pth", many), ("rng_state.pth", many[0]), ("rng_state.pth", None)):
        for old in checkpoint.glob("rng_state*"):
            old.unlink()
        torch.save(states if gpu_states is None else {**states, "cuda": gpu_states}, checkpoint / name)
        train(resume=checkpoint)
        assert draws[-1] == uninterrupted, "the resumed run does not continue from the saved RNG state"
        if gpu_states is not None:
            rng.assert_seed(0, 100)
