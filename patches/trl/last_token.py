"""trl 0.12's DPOTrainer moves each row's tokens to the left and cuts off the empty columns, and one column more.

The longest row of a batch loses its last token, usually the EOS, unless it has both the longest prompt and the longest
answer. That row gets a spare token, which is then the one that is cut.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer

from .._shadow import shadowed

PATCH = Patch(
    summary="Keep the last token of a DPO batch's longest row in the loss.",
    kind="silent",
    when=("trl==0.12.*",),
    module="trl.trainer.dpo_trainer",
    symptom="log-probability lacks a token",
    remedy="Upgrade to trl 0.13 or later.",
    needs=("transformers", "datasets", "trl>=0.9"),
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("DPOTrainer.concatenated_forward", keep_the_last_token)


def keep_the_last_token(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if trainer.is_encoder_decoder:
        return original(trainer, *args, **kwargs)
    join = trainer.concatenated_inputs
    with shadowed(trainer, "concatenated_inputs", lambda *args, **kwargs: with_a_spare_token(join(*args, **kwargs))):
        return original(trainer, *args, **kwargs)


def with_a_spare_token(batch: dict[str, Any]) -> dict[str, Any]:
    prompts, answers = batch["prompt_attention_mask"], batch["completion_attention_mask"]
    length, row = (prompts.sum(1) + answers.sum(1)).max(0)
    if length == prompts.shape[1] + answers.shape[1]:  # no column is empty, so none is cut
        return batch
    say("DPOTrainer would leave the last token of a batch's longest row out of the loss; it no longer does.")
    ids, mask = (torch.nn.functional.pad(tensor, (0, 1)) for tensor in (batch["completion_input_ids"], answers))
    mask[row, answers[row].sum()] = 1
    return {**batch, "completion_input_ids": ids, "completion_attention_mask": mask}


def reproduce(device: str, folder: Path) -> None:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    from compatshim.proof import models, texts
    from compatshim.versions import holds

    def log_probability(prompt: str, answer: str) -> float:
        row, start = torch.tensor(texts.ids(f"{prompt}{answer} </s>")), len(prompt.split())
        return float(
            models.llama()(row[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, row[start:, None]).sum()
        )

    pairs = {
        "prompt": ["<s> a dog", "<s> the old cat sees"],  # older releases add <s> where it is missing
        "chosen": [" likes the red tree", " yes"],
        "rejected": [" no"] * 2,
    }
    settings = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "report_to": [], "bf16": False}
    args = DPOConfig(str(folder), use_cpu=device == "cpu", **settings)
    keyword = "processing_class" if holds("trl>=0.12") else "tokenizer"
    data = {"train_dataset": Dataset.from_dict(pairs), keyword: texts.tokenizer()}
    trainer = DPOTrainer(models.llama(), models.llama(), args=args, **data)
    trainer.train()
    found, wanted = (
        trainer.state.log_history[0]["logps/chosen"],
        sum(map(log_probability, pairs["prompt"], pairs["chosen"])) / 2,
    )
    assert abs(found - wanted) < 1e-3, (
        f"the chosen answers' log-probability lacks a token: {found:.3f}, not {wanted:.3f}"
    )
