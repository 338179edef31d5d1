"""Trainer now spares every norm layer from weight decay. Until 4.52 it decayed many, and in 4.33 even Llama's.

They are decayed again, under torch's AdamW without DeepSpeed or FSDP.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim import era
from compatshim.patch import Editor, Original, Patch, announcer

from ._norm_decay import RULES, keep_decaying, old_groups

PATCH = Patch(
    summary="Decay the norm weights that the script's own transformers decayed.",
    kind="legacy",
    when=("transformers>=4.34",),
    written_for="transformers<4.53",
    module="transformers.trainer",
    symptom="was not decayed",
    remedy="Override get_decay_parameter_names, or accept that norm weights are spared.",
    upstream=("huggingface/transformers#35927",),
    needs=("accelerate",),
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer.create_optimizer", decay_as_before)


def decay_as_before(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = trainer.optimizer
    optimizer = original(trainer, *args, **kwargs)
    chooses = getattr(type(trainer), "get_decay_parameter_names", original).__module__ != PATCH.module
    if (
        given is None
        and trainer.args.weight_decay
        and not (chooses or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
    ):
        rule = next(filter(era.declared, RULES), min(RULES))
        if keep_decaying(trainer.optimizer, old_groups(trainer.model, rule)[0]):
            say("norm weights are decayed, as in the transformers that the script was written for.")
    return optimizer


def reproduce(device: str, folder: Path) -> None:
    import torch
    from transformers import Trainer, TrainingArguments

    from compatshim.proof import models

    plain, model = models.llama(), models.llama()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01, weight_decay=5.0)
    models.causal_loss(plain, models.tokens(8)).backward()
    optimizer.step()
    settings = {"learning_rate": 0.01, "weight_decay": 5.0, "max_steps": 1, "save_strategy": "no", "report_to": []}
    Trainer(
        model, TrainingArguments(str(folder), use_cpu=device == "cpu", **settings), train_dataset=models.dataset(8)
    ).train()
    assert torch.allclose(model.model.norm.weight.cpu(), plain.model.norm.weight, atol=1e-4), "the norm was not decayed"
