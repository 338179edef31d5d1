"""Some samplers draw each epoch's order from a generator as the epoch starts, and a checkpoint lacks that state.

The rest of a resumed epoch then follows another shuffle. This is so for the default sampler before 4.38, and on every
release for grouping by length, for `use_seedable_sampler=False` and for most samplers of a script's own.

The state is saved in a small file beside Trainer's, which a Trainer without compatshim ignores.
"""

from __future__ import annotations

import json
import random
import weakref
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer, marker
from compatshim.versions import holds

from .._bad_files import unreadable
from .._samplers import innermost_sampler

PATCH = Patch(
    summary="Resume an epoch in its own order when the sampler has no seed.",
    kind="silent",
    when=("transformers>=4.31", "torch"),
    module="transformers.trainer",
    symptom="times the uninterrupted run's",
    remedy="Use transformers 4.38 or later, with its default sampler.",
    cost="With such a sampler, each checkpoint holds a shuffle_state file of about 30 kB for each rank.",
    needs=("accelerate",),
)

ORDERED_BY_EPOCH = ("SeedableRandomSampler", "SequentialSampler", "DistributedSampler", "_InfiniteConstantSampler")

say = announcer(__name__)
took_effect = marker(__name__)


class Shuffle:
    def __init__(self, resumed_from: Path | None) -> None:
        self.resumed_from = resumed_from
        self.at_epoch_start: dict[str, Any] | None = None
        self.epoch: int | None = None


shuffles: weakref.WeakKeyDictionary[Any, Shuffle] = weakref.WeakKeyDictionary()  # by callback handler


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", note_the_checkpoint)
    edit.wrap("CallbackHandler.on_epoch_begin", keep_or_restore)
    edit.wrap("Trainer._save_checkpoint", save_beside)


def note_the_checkpoint(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    checkpoint = None if trainer.args.ignore_data_skip else kwargs.get("resume_from_checkpoint")
    shuffles[trainer.callback_handler] = Shuffle(Path(checkpoint) if checkpoint else None)
    return original(trainer, *args, **kwargs)


def keep_or_restore(original: Original, handler: Any, arguments: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    control = original(handler, arguments, state, *args, **kwargs)
    shuffle, sampler = shuffles.get(handler), unseeded_sampler(handler)
    if shuffle is not None and shuffle.resumed_from and sampler is None and holds("transformers<4.35"):
        pass_the_epoch_on(shuffle, handler.train_dataloader, state)
    if shuffle is not None and sampler is not None:
        checkpoint, shuffle.resumed_from = shuffle.resumed_from, None
        known = checkpoint is None or restore(checkpoint / file_name(arguments), sampler, state)
        shuffle.at_epoch_start = generators(sampler) if known else None
    return control


def pass_the_epoch_on(shuffle: Shuffle, loader: Any, state: Any) -> None:
    """accelerate 0.24 and 0.25 shuffle by the epoch, which these Trainers never tell them."""
    shuffle.epoch = int(state.epoch) if shuffle.epoch is None else shuffle.epoch + 1
    if hasattr(loader, "set_epoch"):
        if shuffle.epoch:
            took_effect()
        loader.set_epoch(shuffle.epoch)


def save_beside(original: Original, trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(trainer, model, trial, *args, **kwargs)
    shuffle, sampler = shuffles.get(trainer.callback_handler), unseeded_sampler(trainer.callback_handler)
    if shuffle is not None and sampler is not None and not getattr(trainer.args, "save_only_model", False):
        states = shuffle.at_epoch_start if (trainer.state.epoch or 0) % 1 else generators(sampler)
        folder = Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
        if states is not None and folder.is_dir():
            (folder / file_name(trainer.args)).write_text(json.dumps(states))
    return result


def file_name(arguments: Any) -> str:
    return f"shuffle_state_{arguments.process_index}_of_{arguments.world_size}.json"


def unseeded_sampler(handler: Any) -> Any:
    sampler = innermost_sampler(handler.train_dataloader)
    by_epoch = any(cls.__name__ in ORDERED_BY_EPOCH for cls in type(sampler).__mro__)
    return None if by_epoch or sampler is handler.train_dataloader else sampler


def generators(sampler: Any) -> dict[str, Any]:
    import numpy

    of_numpy, own = numpy.random.get_state(), getattr(sampler, "generator", None)
    return {
        "python": random.getstate(),
        "numpy": [of_numpy[0], of_numpy[1].tolist(), *of_numpy[2:]] if isinstance(of_numpy, tuple) else None,
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
        "sampler": own.get_state().numpy().tobytes().hex() if isinstance(own, torch.Generator) else None,
    }


def restore(path: Path, sampler: Any, state: Any) -> bool:
    """Trainer loads the checkpoint's own RNG state once it has drawn the order."""
    import numpy

    if not path.is_file():
        if (state.epoch or 0) > 1 and state.epoch % 1:
            say(
                f"{path.parent} doesn't hold this epoch's shuffle, so the rest of it may repeat or skip rows.",
                advice=True,
            )
        return False
    try:
        saved = json.loads(path.read_text(encoding="utf-8-sig"))
        version, key, gauss = saved["python"]
        random.setstate((version, tuple(key), gauss))
        if saved["numpy"]:
            numpy.random.set_state(tuple(saved["numpy"]))
        torch.set_rng_state(as_bytes(saved["torch"]))
        if saved["sampler"] and isinstance(getattr(sampler, "generator", None), torch.Generator):
            sampler.generator.set_state(as_bytes(saved["sampler"]))
    except (ValueError, KeyError, TypeError, IndexError, RuntimeError) as error:
        raise unreadable(path, error) from error
    say("the resumed epoch follows the shuffle that it began with.")
    return True


def as_bytes(digits: str) -> torch.Tensor:
    return torch.tensor(list(bytes.fromhex(digits)), dtype=torch.uint8, device="cpu")


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import resumes

    unseeded: dict[str, Any] = {}
    if holds("transformers>=4.38"):
        unseeded["accelerator_config"] = {"use_seedable_sampler": False}
    resumes.trainer_resume(device, folder, stops=(1, 3, 4), **unseeded).require()
