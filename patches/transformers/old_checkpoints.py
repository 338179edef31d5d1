"""An older Trainer's checkpoint has no batch size or callback states, and groups the parameters differently.

The old grouping is recognised by its sizes and shapes, and each parameter gets its own state back. Norm weights that
the run was decaying go on being decayed.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer, marker

from .._shadow import shadowed
from ._norm_decay import RULES, keep_decaying, old_groups

PATCH = Patch(
    summary="Resume a checkpoint that an older Trainer wrote.",
    kind="crash",
    when=("transformers>=4.34",),
    module="transformers.trainer",
    symptom=("unsupported operand type(s) for //", "doesn't match the size of optimizer's group"),
    errors=(
        r"compare_trainer_and_checkpoint_args >> unsupported operand type\(s\) for //",
        "transformers/trainer.py >> doesn't match the size of optimizer's group",
    ),
    remedy="Finish the run on its own release, or start again from the checkpoint's weights.",
    needs=("accelerate",),
)

say = announcer(__name__)
took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._load_optimizer_and_scheduler", load_with_todays_groups)
    edit.wrap("Trainer._save_checkpoint", make_room_for_callback_states)
    for compare in ("compare_trainer_and_checkpoint_args", "Trainer.compare_trainer_and_checkpoint_args"):
        if edit.has(compare):
            edit.wrap(compare, assume_the_same_batch_size)


def assume_the_same_batch_size(original: Original, *args: Any) -> Any:
    arguments, state = args[-2:]
    if state.train_batch_size is None:
        took_effect()
        state.train_batch_size = arguments.train_batch_size
    return original(*args)


def make_room_for_callback_states(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    states = getattr(trainer.state, "stateful_callbacks", {})
    for callback in (*trainer.callback_handler.callbacks, trainer.control):
        if callable(getattr(callback, "state", None)) and type(callback).__name__ not in states:
            took_effect()
            states[type(callback).__name__] = {}
    return original(trainer, *args, **kwargs)


def load_with_todays_groups(original: Original, trainer: Any, checkpoint: Any) -> None:
    if checkpoint is None or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return original(trainer, checkpoint)  # type: ignore[no-any-return]
    load = functools.partial(regroup_and_load, trainer, trainer.optimizer.load_state_dict)
    with shadowed(trainer.optimizer, "load_state_dict", load):
        original(trainer, checkpoint)


def regroup_and_load(trainer: Any, load: Original, saved: Any) -> Any:
    groups, theirs = trainer.optimizer.param_groups, saved.get("param_groups", []) if isinstance(saved, dict) else []
    if len(groups) != 2 or len(theirs) != 2 or fits(saved, [group["params"] for group in groups]):
        return load(saved)
    candidates = (old_groups(trainer.model, rule) for rule in RULES)
    old = next((candidate for candidate in candidates if fits(saved, candidate)), None)
    numbers = {id(p): n for ours, group in zip(old or (), theirs) for p, n in zip(ours, group["params"])}
    if old is None or numbers.keys() != {id(parameter) for group in groups for parameter in group["params"]}:
        return load(saved)  # which says that they don't match
    regrouped = [{**their, "params": [numbers[id(p)] for p in group["params"]]} for group, their in zip(groups, theirs)]
    took_effect()
    result = load({**saved, "param_groups": regrouped})
    if theirs[0].get("weight_decay") and not keep_decaying(trainer.optimizer, old[0]):
        say("the checkpoint's run decayed its norm weights, which from here on are spared.")
    return result


def fits(saved: dict[str, Any], groups: Any) -> bool:
    for parameters, group in zip(groups, saved["param_groups"]):
        if len(parameters) != len(group["params"]):
            return False
        for parameter, number in zip(parameters, group["params"]):
            moment = saved["state"].get(number, {}).get("exp_avg")
            if moment is not None and moment.shape != parameter.shape:
                return False
    return True


def reproduce(device: str, folder: Path) -> None:
    import json

    import torch
    from safetensors.torch import save_file
    from transformers import Trainer, TrainingArguments

    from compatshim.proof import models, oracle

    plain, checkpoint = models.llama(), folder / "checkpoint-2"
    groups = [{"params": list(plain.parameters()), "weight_decay": 0.5}, {"params": [], "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    checkpoint.mkdir()
    for step in range(4):
        if step == 2:  # as transformers 4.33 left it
            save_file(plain.state_dict(), checkpoint / "model.safetensors")
            torch.save(plain.state_dict(), checkpoint / "pytorch_model.bin")
            torch.save(optimizer.state_dict(), checkpoint / "optimizer.pt")
            torch.save(schedule.state_dict(), checkpoint / "scheduler.pt")
            (checkpoint / "trainer_state.json").write_text(
                json.dumps({"global_step": 2, "epoch": 2.0, "save_steps": 2})
            )
        models.causal_loss(plain, models.tokens(8)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    settings = {"learning_rate": 0.01, "weight_decay": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 9e9}
    args = TrainingArguments(str(folder), use_cpu=device == "cpu", max_steps=4, save_steps=2, report_to=[], **settings)
    trainer = Trainer(models.llama(), args, train_dataset=models.dataset(8))
    trainer.train(resume_from_checkpoint=True)
    assert (
        oracle.distance(oracle.weights(trainer.model), oracle.weights(plain)) < 1e-3
        and (folder / "checkpoint-4").is_dir()
    )
