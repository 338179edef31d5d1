"""transformers 4.46 put `compute_loss_func` in the middle of Trainer's arguments, and old trl passes them by position.

DPOTrainer does so up to 0.7.1, and RewardTrainer up to 0.8.1. Their optimizers then arrive as the callbacks. That is
how such a call is known, and the rest is moved along by one.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Build the DPO and reward trainers of a trl older than 0.8.2 on transformers 4.46 and later.",
    kind="crash",
    when=("trl<0.8.2", "transformers>=4.46"),
    module="transformers.trainer",
    symptom="cannot unpack non-iterable NoneType object",
    errors=("(?s)trl/trainer/.*transformers/trainer.py >> cannot unpack non-iterable NoneType object",),
    remedy="Upgrade to trl 0.8.2 or later.",
    needs=("accelerate", "peft"),
)

took_effect = marker(__name__)

LOSS_FUNCTION, OLD_OPTIMIZERS = 7, 9  # positions


def apply(edit: Editor) -> None:
    edit.wrap("Trainer.__init__", skip_the_loss_function)


def skip_the_loss_function(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if len(args) > OLD_OPTIMIZERS and are_optimizers(args[OLD_OPTIMIZERS]):
        took_effect()
        args = (*args[:LOSS_FUNCTION], None, *args[LOSS_FUNCTION:])
    original(trainer, *args, **kwargs)


def are_optimizers(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and (value[0] is None or hasattr(value[0], "param_groups"))


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import workloads
    from compatshim.versions import holds

    workloads.check("dpo", device, folder)
    if holds("trl<0.9"):  # later ones take a RewardConfig and a Dataset
        train_a_reward_model(device, folder)


def train_a_reward_model(device: str, folder: Path) -> None:
    import torch
    from transformers import LlamaForSequenceClassification, TrainingArguments
    from trl import RewardTrainer

    from compatshim.proof import models, oracle

    def scorer() -> Any:
        return LlamaForSequenceClassification(models.llama(num_labels=1, pad_token_id=0).config)

    def loss(model: Any, pairs: torch.Tensor) -> torch.Tensor:
        return -torch.nn.functional.logsigmoid(model(pairs[:, 0]).logits - model(pairs[:, 1]).logits).mean()

    pairs, model = models.tokens(8).clamp(min=1).view(4, 2, -1), scorer()
    batch = {"input_ids_chosen": pairs[:, 0], "input_ids_rejected": pairs[:, 1]}
    batch.update({name.replace("input_ids", "attention_mask"): torch.ones_like(ids) for name, ids in batch.items()})
    optimizer = oracle.sgd(model)
    constant = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    args = TrainingArguments(str(folder), max_steps=1, max_grad_norm=0.0, report_to=[], use_cpu=device == "cpu")
    RewardTrainer(model, args, lambda _: batch, [{}], optimizers=(optimizer, constant)).train()
    oracle.plain_loop(scorer(), [pairs], loss).assert_matched_by(model)
