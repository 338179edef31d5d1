"""An `auto_find_batch_size` retry starts from whatever the failed attempt left behind.

Its random numbers are spent, so dropout and the data order differ from a fresh run's, and its DDP wrapper still
waits for the gradients of the failed step. Updates that it made can't be taken back, so the user is told of them.
"""

from __future__ import annotations

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch

from compatshim.patch import Editor, Original, Patch, announcer

from ._retry import will_retry

PATCH = Patch(
    summary="Start a batch-size retry as a fresh run would, and say when it keeps earlier updates.",
    kind="silent",
    when=("transformers>=4.29", "accelerate", "torch"),
    module="transformers.trainer",
    symptom=("differ from a fresh run's", "Expected to have finished reduction", "ready only once"),
    remedy="Restart the job with the batch size that fits.",
    ranks=2,
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", clean_up_for_a_retry)


def clean_up_for_a_retry(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not trainer.args.auto_find_batch_size:
        return original(trainer, *args, **kwargs)
    rewind, state_before = remember_generators(trainer.args.device), trainer.state
    try:
        return original(trainer, *args, **kwargs)
    except RuntimeError as error:
        if will_retry(trainer, error):
            rewind()
            forget_the_step(trainer)
            updates = (
                0 if trainer.state is state_before else kept_updates(trainer, kwargs.get("resume_from_checkpoint"))
            )
            tell(updates)
        raise


def remember_generators(device: torch.device) -> Callable[[], None]:
    python, arrays, cpu = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def rewind() -> None:
        random.setstate(python)
        numpy.random.set_state(arrays)
        torch.set_rng_state(cpu)
        if gpu is not None:
            torch.cuda.set_rng_state(gpu, device)

    return rewind


def forget_the_step(trainer: Any) -> None:
    scaler = trainer.accelerator.scaler
    getattr(scaler, "_per_optimizer_states", {}).clear()  # or it refuses to unscale again
    if isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel):
        if hasattr(trainer.model_wrapped, "_remove_autograd_hooks"):  # before torch 2.1 they last as long as it does
            trainer.model_wrapped._remove_autograd_hooks()
        trainer.model_wrapped = trainer.model


def kept_updates(trainer: Any, checkpoint: str | None) -> int:
    if checkpoint is None:
        return int(trainer.state.global_step)
    state = Path(checkpoint, "trainer_state.json")
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:  # these load the checkpoint again on each attempt
        return 0
    return max(
        0, int(trainer.state.global_step - (json.loads(state.read_text())["global_step"] if state.is_file() else 0))
    )


def tell(updates: int) -> None:
    if updates:
        say(
            f"memory ran out after {updates} updates. The retry keeps them in the weights and the optimizer, but "
            "repeats their steps and data. For a clean run, restart with the batch size that fits."
        )
    else:
        say("memory ran out; the retry starts with the same random state as the first attempt.")


def reproduce(device: str, folder: Path) -> None:
    from transformers import Trainer

    from compatshim.proof import models, reentry
    from compatshim.proof.oracle import each, told
    from compatshim.proof.setups import Setup

    def shuffled_losses(batch_size: int) -> list[float]:
        model = models.llama()
        model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: torch.dropout(out, 0.5, True))
        reentry.starve(model, "forward", device)
        size = {"per_device_train_batch_size": batch_size, "auto_find_batch_size": True}
        trainer = Trainer(
            model, Setup("ddp").arguments(device, folder, max_steps=3, **size), train_dataset=models.dataset(24)
        )
        trainer.train()
        return reentry.InOrderTrainer.losses(trainer)

    retried, fresh = shuffled_losses(2 * reentry.FITS), shuffled_losses(reentry.FITS)
    assert numpy.allclose(retried, fresh, atol=2e-4), f"the losses {retried} differ from a fresh run's {fresh}"

    for setup, event in each((Setup("ddp"), "backward"), (Setup("ddp"), "forward"), (Setup("ddp"), "twice")):
        reentry.check(setup, event, device, folder)

    def fail_in_the_third_step(module: torch.nn.Module, inputs: Any) -> None:
        if late.state.global_step == 2 and len(inputs[0]) > reentry.FITS:
            models.run_out_of_memory(device)

    arguments = Setup("ddp").arguments(
        device, folder, max_steps=3, per_device_train_batch_size=4, auto_find_batch_size=True
    )
    late = reentry.InOrderTrainer(models.llama(), arguments)
    late.model.lm_head.register_forward_pre_hook(fail_in_the_third_step)
    with told("after 2 updates", "keeps them"):
        late.train()
