"""The DeepSpeed engine updates on every Nth micro-batch, whatever Trainer does.

Trainer also steps at the end of an epoch that is short of a full accumulation, so it logs and schedules steps that
never happen. More ranks mean shorter epochs, which is why a small LoRA run learns less on two GPUs than on one.
accelerate 1.8 passes Trainer's decision on, but before 4.46.2 Trainer's decision is not yet in place at backward.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer
from compatshim.versions import holds

PATCH = Patch(
    summary="Make the DeepSpeed engine update exactly when Trainer steps.",
    kind="silent",
    when=("transformers>=4.30", "deepspeed", "transformers<4.46 or accelerate<1.8"),
    module="transformers.trainer",
    also=("accelerate.accelerator",),
    symptom=("the engine updated", "the weights differ"),
    remedy="Upgrade to transformers 4.46 and accelerate 1.8, or later.",
    upstream=("huggingface/accelerate#3552", "InternLM/InternLM-XComposer#426"),
    needs=("peft",),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)
running: dict[Any, Clock] = {}  # by accelerator


class Clock:
    """Counts a Trainer's micro-batches, to know before backward whether Trainer will step after it."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.trainer_decides_first = holds("transformers>=4.46.2")
        self.in_run = self.in_epoch = 0

    def hear(self, event: str) -> None:
        if event == "on_epoch_begin":
            self.in_epoch = 0
        elif event in ("on_substep_end", "on_step_end"):
            self.in_run += 1
            self.in_epoch += 1

    def trainer_will_step(self) -> bool:
        if self.trainer_decides_first:
            return bool(self.trainer.accelerator.sync_gradients)
        accumulation = self.trainer.args.gradient_accumulation_steps
        return bool((self.in_run + 1) % accumulation == 0 or self.in_epoch + 1 == self.epoch_length() <= accumulation)

    def epoch_length(self) -> int:
        try:
            return len(self.trainer.callback_handler.train_dataloader)
        except TypeError:  # a stream: Trainer treats the whole run as one epoch
            return int(self.trainer.args.max_steps * self.trainer.args.gradient_accumulation_steps)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", run_with_a_clock)
    edit.wrap("CallbackHandler.call_event", advance_the_clock)
    edit.also("accelerate.accelerator", lambda edit: edit.wrap("Accelerator.backward", tell_the_engine))


def run_with_a_clock(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.is_deepspeed_enabled:
        running[trainer.accelerator] = Clock(trainer)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        running.pop(trainer.accelerator, None)


def advance_the_clock(original: Original, handler: Any, event: str, *args: Any, **kwargs: Any) -> Any:
    for clock in running.values():
        if clock.trainer.callback_handler is handler:
            clock.hear(event)
    return original(handler, event, *args, **kwargs)


def tell_the_engine(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if accelerator in running:
        engine, stepping = accelerator.deepspeed_engine_wrapped.engine, running[accelerator].trainer_will_step()
        if stepping != ((engine.micro_steps + 1) % engine.gradient_accumulation_steps() == 0):
            say(
                "an epoch ended within an accumulation; DeepSpeed now updates when Trainer steps, not by its own count."
            )
        accelerator.gradient_state._set_sync_gradients(stepping)  # accelerate 1.8 passes this to the engine
        engine.set_gradient_accumulation_boundary(stepping)
        if stepping and getattr(engine, "inside_no_sync_ctxt", False):  # accumulate() went by its own count too
            engine.inside_no_sync_ctxt = False
    return original(accelerator, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof.oracle import each
    from compatshim.proof.setups import Setup

    short_epochs = [(Setup(mode, lora=True), 6, 8) for mode in ("zero2", "zero1", "zero3")]
    for setup, rows, accumulation in each(*short_epochs, (Setup("zero2"), 10, 2), (Setup("zero2"), 8, 2)):
        check_against_a_replay(
            setup,
            setup.arguments(
                device,
                folder,
                per_device_train_batch_size=1,
                gradient_accumulation_steps=accumulation,
                num_train_epochs=3,
            ),
            rows,
        )


def check_against_a_replay(setup: Any, arguments: Any, rows: int) -> None:
    """The plain loop gets the micro-batches that the ranks got, and steps where Trainer said that it stepped."""
    import torch
    from transformers import TrainerCallback

    from compatshim.proof import models, oracle, reentry

    windows: list[list[torch.Tensor]] = [[]]

    class EndOfWindow(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            windows.append([])

    class Recording(reentry.InOrderTrainer):
        def training_step(self, model: Any, inputs: Any, *_: object) -> torch.Tensor:
            batch = self._prepare_inputs(inputs)["input_ids"]
            windows[-1].append(self.accelerator.gather(batch).cpu())
            loss = models.causal_loss(model, batch)
            self.accelerator.backward(loss)
            return loss.detach()

    def window_loss(model: torch.nn.Module, window: list[torch.Tensor]) -> torch.Tensor:
        divisor = len(window) if holds("transformers>=4.46") else arguments.gradient_accumulation_steps
        return sum(models.causal_loss(model, batch) for batch in window) / divisor

    trainer = Recording(setup.model(), arguments, rows)
    trainer.add_callback(EndOfWindow)
    trainer.train()
    updates, steps = trainer.model_wrapped.global_steps, trainer.state.global_step
    assert updates == steps, f"the engine updated {updates} times in Trainer's {steps} steps"
    oracle.plain_loop(setup.model(), windows[:-1], window_loss).assert_matched_by(trainer.model)
