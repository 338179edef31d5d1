"""A Trainer that is entered more than once, checked against a plain loop."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PrinterCallback, Trainer

from compatshim.proof import models, oracle
from compatshim.proof.setups import Setup

FITS, STEPS, ROWS = 2, 3, 24
EVENTS = ("backward", "forward", "head", "wrapping", "twice", "evaluate first")  # the first four run out of memory


class InOrderTrainer(Trainer):
    def __init__(self, model: nn.Module, arguments: Any, rows: int = ROWS) -> None:
        super().__init__(model, arguments, train_dataset=models.dataset(rows), eval_dataset=models.dataset(4))
        self.remove_callback(PrinterCallback)

    def _get_train_sampler(self, *_: object) -> torch.utils.data.Sampler:
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def losses(self) -> list[float]:
        return [float(entry["loss"]) for entry in self.state.log_history if "loss" in entry]


def batches(size: int = FITS) -> Sequence[torch.Tensor]:
    """What InOrderTrainer feeds to all ranks together in its first STEPS steps."""
    return list(models.tokens(ROWS).split(size * torch.distributed.get_world_size())[:STEPS])


def starve(model: nn.Module, when: str, device: str) -> None:
    """Make batches above FITS run out of memory in a layer's `forward` or `backward`, or in the `head`."""

    def check_batch(module: nn.Module, inputs: object, output: torch.Tensor) -> None:
        if len(output) > FITS and module.training:
            if when != "backward":
                models.run_out_of_memory(device)
            elif output.requires_grad:
                output.register_hook(lambda _: models.run_out_of_memory(device))

    name = "lm_head" if when == "head" else "layers.0.mlp"
    next(module for path, module in model.named_modules() if path.endswith(name)).register_forward_hook(check_batch)


def starve_second_unit(setup: Setup, device: str) -> None:
    """Run out of memory once, when FSDP has wrapped one layer and not the rest."""
    from torch.distributed import fsdp

    owner, name = (fsdp, "fully_shard")
    if setup.mode == "fsdp1":
        owner, name = fsdp.fully_sharded_data_parallel, "_init_param_handle_from_module"
    wrap_unit, calls = getattr(owner, name), itertools.count(1)

    def fail_the_second_time(*args: Any, **kwargs: Any) -> Any:
        if next(calls) == 2:
            setattr(owner, name, wrap_unit)
            models.run_out_of_memory(device)
        return wrap_unit(*args, **kwargs)

    setattr(owner, name, fail_the_second_time)


def check(setup: Setup, event: str, device: str, folder: Path, **overrides: Any) -> InOrderTrainer:
    retry = event not in ("twice", "evaluate first")
    right = oracle.plain_loop(setup.model(), [*batches()] * (2 if event == "twice" else 1), models.causal_loss)
    model = setup.model()
    size = {"per_device_train_batch_size": 2 * FITS if retry else FITS, "auto_find_batch_size": retry}
    trainer = InOrderTrainer(model, setup.arguments(device, folder, max_steps=STEPS, **size, **overrides))
    losses = []
    if event == "twice":
        trainer.train()
        losses = trainer.losses()
    elif event == "evaluate first":
        wanted = models.causal_loss(setup.model(), models.tokens(4)).item()
        got = trainer.evaluate()["eval_loss"]
        assert abs(got - wanted) < 0.03, f"evaluate() gave the loss {got}, not {wanted}"
    else:
        starve(model, "forward" if event == "wrapping" else event, device)
    if event == "wrapping":
        starve_second_unit(setup, device)
    trainer.train()
    setup.assert_wraps(trainer.model_wrapped)
    depths = [name.count("_checkpoint_wrapped_module") for name, _ in trainer.model.named_modules()]
    assert max(depths) == setup.checkpointing, f"the layers are checkpointed {max(depths)} times over"
    right.assert_losses(losses + trainer.losses(), 0.03 if setup.bf16 else 2e-3)
    right.assert_matched_by(trainer.model, 0.1 if setup.bf16 else 1e-3)
    return trainer
