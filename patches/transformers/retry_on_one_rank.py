"""`auto_find_batch_size` retries on the rank that ran out of memory, while the others are still in the step.

Their collectives no longer match, so the job hangs or mixes unrelated tensors. The others can't be called back
from inside a collective, so a retry goes ahead only if every rank failed, and at the same point.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, marker

from .. import _ranks
from ._retry import will_retry

PATCH = Patch(
    summary="Stop a batch-size retry, with the cause, when only some ranks ran out of memory.",
    kind="guard",
    when=("transformers>=4.29", "accelerate", "torch"),
    module="transformers.trainer",
    symptom="retried alone",
    remedy="Turn auto_find_batch_size off, and set a batch size that fits every rank.",
    cost="After running out of memory, a rank waits up to COMPATSHIM_RANK_WAIT for the others.",
    ranks=2,
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", retry_only_together)


def retry_only_together(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not trainer.args.auto_find_batch_size or _ranks.world_size() == 1:
        return original(trainer, *args, **kwargs)
    start = collectives_so_far()
    try:
        return original(trainer, *args, **kwargs)
    except RuntimeError as error:
        if will_retry(trainer, error):
            points = _ranks.meet("retry", f"{trainer.state.global_step} {collectives_so_far() - start}")
            if points is None or len(set(points)) > 1:
                took_effect()
                # accelerate retries any error that holds the words "out of memory." so these differ.
                raise RuntimeError(
                    f"compatshim: memory ran out on rank {_ranks.rank()}, but not at the same point on every rank, "
                    "so auto_find_batch_size can't retry without the ranks falling out of step. Set "
                    f"per_device_train_batch_size below {trainer._train_batch_size} and restart."
                ) from error
        raise


def collectives_so_far() -> int:
    try:
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())
    except RuntimeError:  # only gloo, NCCL and UCC count them
        return 0


def reproduce(device: str, folder: Path) -> None:
    import os
    import time

    from compatshim.proof import models, reentry
    from compatshim.proof.oracle import stopped
    from compatshim.proof.setups import Setup

    os.environ["COMPATSHIM_RANK_WAIT"] = "2"
    attempts, outcome = [], folder / "rank-0-finished"

    class Lopsided(reentry.InOrderTrainer):
        def get_train_dataloader(self) -> Any:
            attempts.append(self._train_batch_size)
            assert len(attempts) == 1, "rank 0 retried alone, while rank 1 is still in the first attempt"
            return super().get_train_dataloader()

        def compute_loss(self, *args: Any, **kwargs: Any) -> None:
            if self.args.process_index == 0:
                models.run_out_of_memory(device)
            while not outcome.exists():  # as busy as inside a collective, but able to leave
                time.sleep(0.05)
            raise InterruptedError("rank 0 has stopped")

    trainer = Lopsided(models.llama(), Setup("ddp").arguments(device, folder, max_steps=1, auto_find_batch_size=True))
    cause = ("memory ran out on rank 0", "batch_size below 2") if trainer.args.process_index == 0 else ("has stopped",)
    with stopped(*cause):
        trainer.train()
    outcome.touch()
