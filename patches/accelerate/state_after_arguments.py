"""Making a TrainingArguments wipes the state that all Accelerators share, and those that exist stop working.

The wiped state is put back only when one of them reaches for it, so a script that worked sees no change. The next
Accelerator, such as a Trainer's, starts from what the arguments set up.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Keep an Accelerator working after a later TrainingArguments.",
    kind="crash",
    when=("accelerate>=0.21", "transformers>=4.30"),
    module="transformers.training_args",
    also=("accelerate.state", "accelerate.accelerator"),
    symptom=("_reset_state()", "'AcceleratorState' object has no attribute"),
    errors=(r"AcceleratorState` object has no attribute .*_reset_state\(\)",),
    remedy="Make the TrainingArguments before the Accelerator.",
    upstream=("huggingface/transformers#35702", "huggingface/accelerate#1809"),
    needs=("deepspeed",),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)

Snapshot = tuple[dict[str, Any], dict[str, Any]]  # of AcceleratorState and PartialState
kept: dict[str, Snapshot] = {}  # "wiped" until it is put back; then "displaced", which is what the arguments set up


def apply(edit: Editor) -> None:
    edit.wrap("TrainingArguments.__post_init__", keep_the_wiped_state)
    edit.also("accelerate.state", apply_to_state)
    edit.also("accelerate.accelerator", lambda edit: edit.wrap("Accelerator.__init__", start_from_the_arguments))


def apply_to_state(edit: Editor) -> None:
    edit.add("AcceleratorState.__getattr__", no_such_attribute)  # the earliest releases have none
    edit.wrap("AcceleratorState.__getattr__", put_the_state_back)


def no_such_attribute(state: Any, name: str) -> Any:
    raise AttributeError(f"'{type(state).__name__}' object has no attribute '{name}'")


def shared_states() -> Snapshot:
    from accelerate.state import AcceleratorState, PartialState

    return AcceleratorState._shared_state, PartialState._shared_state


def snapshot() -> Snapshot:
    accelerators, partial = shared_states()
    return dict(accelerators), dict(partial)


def restore(saved: Snapshot) -> None:
    for state, values in zip(shared_states(), saved):
        state.clear()
        state.update(values)


def keep_the_wiped_state(original: Original, arguments: Any) -> None:
    before = snapshot()
    original(arguments)
    if before[0] and not shared_states()[0]:
        kept.clear()
        kept["wiped"] = before


def put_the_state_back(original: Original, state: Any, name: str) -> Any:
    if "wiped" not in kept or shared_states()[0]:
        return original(state, name)
    took_effect()
    kept["displaced"] = snapshot()
    restore(kept.pop("wiped"))
    return getattr(state, name)


def start_from_the_arguments(original: Original, *args: Any, **kwargs: Any) -> None:
    if "displaced" in kept and shared_states()[0]:
        restore(kept["displaced"])
    kept.clear()
    original(*args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from accelerate import Accelerator
    from transformers import TrainingArguments

    from compatshim.proof import models, oracle, reentry
    from compatshim.proof.setups import Setup, own_share, zero_config

    right = oracle.plain_loop(models.mlp(), [models.features(4)], models.square_loss)
    accelerator, model = Accelerator(), models.mlp()
    model, optimizer = accelerator.prepare(model, oracle.sgd(model))
    settings = {"per_device_train_batch_size": 2, "max_grad_norm": 0.0, "max_steps": 1, "save_strategy": "no"}
    arguments = TrainingArguments(str(folder), deepspeed=zero_config(2), report_to=[], **settings)
    accelerator.backward(models.square_loss(model, own_share(models.features(4), device)))
    optimizer.step()
    right.assert_matched_by(model)

    trainer = reentry.InOrderTrainer(models.llama(), arguments)
    trainer.train()
    Setup("zero2").assert_wraps(trainer.model_wrapped)
