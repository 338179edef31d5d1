"""RewardTrainer no longer knows the columns `input_ids_chosen` and `input_ids_rejected`, which older scripts make.

It then tokenizes the text again, in its own way, or fails if there is none. Those rows were never filtered by length.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim import era, versions
from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed
from ._calls import columns

PATCH = Patch(
    summary="Train a reward model on rows that the script has tokenized into input_ids_chosen.",
    kind="crash",
    when=("trl>=0.24",),
    module="trl.trainer.reward_trainer",
    symptom="KeyError: 'chosen'",
    errors=("reward_trainer.py >> KeyError: 'chosen'",),
    remedy="Name the columns chosen_ids and rejected_ids, without padding.",
    needs=("datasets",),
)

took_effect = marker(__name__)

SIDES = ("chosen", "rejected")


def apply(edit: Editor) -> None:
    edit.wrap("RewardTrainer._prepare_dataset", take_the_old_columns)


def take_the_old_columns(original: Original, trainer: Any, dataset: Any, tokenizer: Any, config: Any, name: str) -> Any:
    if not {f"input_ids_{side}" for side in SIDES} <= {*columns(dataset)}:
        return original(trainer, dataset, tokenizer, config, name)
    took_effect()
    era.note("column input_ids_chosen", "trl 0.23")
    suffix = "_ids" if versions.holds("trl>=0.29") else "_input_ids"
    renamed = dataset.map(lambda row: {side + suffix: unpadded(row, side) for side in SIDES})
    with shadowed(config, "max_length", None):
        return original(trainer, renamed, tokenizer, config, name)


def unpadded(row: dict[str, Any], side: str) -> list[int]:
    """The collator now makes the mask, and takes every token for a real one."""
    tokens, mask = row[f"input_ids_{side}"], row.get(f"attention_mask_{side}")
    return [int(token) for at, token in enumerate(tokens) if mask is None or mask[at]]


def reproduce(device: str, folder: Path) -> None:
    import torch
    from datasets import Dataset
    from transformers import LlamaForSequenceClassification
    from trl import RewardConfig, RewardTrainer

    from compatshim.proof import models, texts

    model, tokenizer = (
        LlamaForSequenceClassification(models.llama(num_labels=1, pad_token_id=0).config),
        texts.tokenizer(),
    )
    sides = dict(zip(SIDES, (tokenizer(texts.SENTENCES[at::2], padding=True) for at in (0, 1))))
    chosen, rejected = (model(**{k: torch.tensor(v) for k, v in rows.items()}).logits for rows in sides.values())
    data = Dataset.from_dict({f"{name}_{side}": rows[name] for side, rows in sides.items() for name in rows})
    args = RewardConfig(str(folder), use_cpu=device == "cpu", bf16=False, max_steps=1, max_length=4, report_to=[])
    loss = RewardTrainer(model, args, train_dataset=data, processing_class=tokenizer).train().training_loss
    assert abs(loss + torch.nn.functional.logsigmoid(chosen - rejected).mean().item()) < 1e-4
