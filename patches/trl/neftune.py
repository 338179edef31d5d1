"""SFTConfig has a `neftune_noise_alpha` of its own, from which trl concludes that Trainer implements NEFTune.

Before transformers 4.35 it doesn't. trl's own implementation is switched on in its place.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Train with SFTConfig before transformers 4.35.",
    kind="crash",
    when=("trl>=0.9,<0.12", "transformers<4.35"),
    module="trl.trainer.sft_trainer",
    symptom="has no attribute 'neftune_noise_alpha'",
    errors=("has no attribute 'neftune_noise_alpha'",),
    remedy="Upgrade to transformers 4.35 or later.",
    upstream=("huggingface/trl#1837", "huggingface/trl#1841"),
    needs=("accelerate", "peft"),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("SFTTrainer.__init__", use_trls_neftune)


def use_trls_neftune(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    if trainer._trainer_supports_neftune:
        took_effect()
        trainer._trainer_supports_neftune = False
        trainer.neftune_noise_alpha = trainer.args.neftune_noise_alpha


def reproduce(device: str, folder: Path) -> None:
    from trl import SFTTrainer

    from compatshim.proof import workloads

    workloads.check("sft", device, folder)
    if not PATCH.in_range:
        return
    plain = workloads.trainer("sft", device, folder)
    arguments = dataclasses.replace(plain.args, neftune_noise_alpha=50.0)
    noisy = SFTTrainer(plain.model, arguments, train_dataset=plain.train_dataset, tokenizer=plain.tokenizer)
    noisy.train()
    assert abs(workloads.logged(noisy)[0] - workloads.plain_losses("sft")[0]) > 0.01, "the noise was dropped"
