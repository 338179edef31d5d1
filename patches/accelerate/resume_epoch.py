"""A loader's epoch doesn't reach the seeded sampler that shuffles by it, so a resumed run repeats the first shuffle.

`skip_first_batches` builds a loader that starts at epoch 0, and before 1.7 `set_epoch` doesn't look below the layer
that skips. Rows are repeated and others left out. In 0.24 no epoch reaches it, so every epoch has the same shuffle.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer, marker

from .._samplers import innermost_sampler

PATCH = Patch(
    summary="Keep the epoch's shuffle when a run resumes, on any number of ranks.",
    kind="silent",
    when=("accelerate>=0.24,<1.15",),
    module="accelerate.data_loader",
    symptom=("resumed on rows", "every epoch has the same shuffle"),
    remedy="Upgrade to accelerate 1.15 or later.",
    upstream=("huggingface/accelerate#4071",),
    needs=("accelerate>=0.24",),
)

say = announcer(__name__)
took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("skip_first_batches", keep_the_epoch)
    edit.wrap("DataLoaderShard.set_epoch", reach_the_sampler)
    edit.wrap("DataLoaderDispatcher.set_epoch", reach_the_sampler)


def keep_the_epoch(original: Original, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    skipping = original(dataloader, *args, **kwargs)
    if getattr(skipping, "iteration", None) == 0 and getattr(dataloader, "iteration", 0):
        skipping.iteration = dataloader.iteration
        say("the resumed epoch keeps its own shuffle, instead of the first epoch's.")
    return skipping


def reach_the_sampler(original: Original, loader: Any, epoch: int) -> None:
    """Only forwards: the sampler also counts for itself, and is ahead where a loop never runs the loader out."""
    sampler = innermost_sampler(loader)
    seeded = type(sampler).__name__ == "SeedableRandomSampler"
    if seeded and sampler.epoch == 0 and epoch > 1 and hasattr(sampler, "seed"):
        add_the_skipped_epochs(sampler, epoch)
    original(loader, epoch)
    if seeded and sampler.epoch < epoch:
        if sampler.epoch == 0:
            say("the resumed epoch keeps its own shuffle, instead of the first epoch's.")
        took_effect()
        sampler.set_epoch(epoch)


def add_the_skipped_epochs(sampler: Any, epoch: int) -> None:
    """From 0.25 to 0.27.1, whose sampler has a `seed`, each epoch adds its number to the seed of the one before."""
    took_effect()
    if sampler.generator is None:
        sampler.seed += sum(range(epoch))
    else:
        sampler.generator.manual_seed(sampler.generator.initial_seed() + sum(range(epoch)))


def reproduce(device: str, folder: Path) -> None:
    import torch
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader, skip_first_batches

    from compatshim.proof.oracle import each
    from compatshim.versions import holds

    seeded = {"use_seedable_sampler": True} if holds("accelerate>=0.26") else {}  # 0.24 and 0.25 always use it

    def loader(ranks: int) -> Any:
        torch.manual_seed(0)
        shuffled = torch.utils.data.DataLoader(range(16), 2, shuffle=True)
        return prepare_data_loader(shuffled, num_processes=ranks, process_index=0, **seeded)

    Accelerator(cpu=device == "cpu")
    for ranks, epoch_first in each((1, True), (1, False), (2, True), (2, False)):
        if holds("accelerate<0.25" if ranks == 1 else "accelerate>=0.27.2,<0.29"):  # these have no seeded sampler there
            continue
        whole, resumed = loader(ranks), loader(ranks)
        first, _, third = (torch.cat(list(whole)).tolist() for _ in range(3))
        assert first != third, "every epoch has the same shuffle"
        due = third[2:]
        if epoch_first:  # as in transformers 4
            resumed.set_epoch(2)
        resumed = skip_first_batches(resumed, 1)
        if not epoch_first:
            resumed.set_epoch(2)
        rows = torch.cat(list(resumed)).tolist()
        assert rows == due, f"it resumed on rows {rows}, not {due}"
