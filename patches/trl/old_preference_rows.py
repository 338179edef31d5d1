"""DPOTrainer and RewardTrainer now tokenize a pair in another way than they did.

DPO tokenized the prompt and each answer apart, without special tokens, and added EOS; from trl 0.7.5 to 0.11 it
tokenized them together and added BOS too. Until 0.11 it cut only the rows that were too long. Reward rows got no EOS.
"""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from typing import Any

from compatshim import era, versions
from compatshim.patch import Editor, Original, Patch, announcer

from ._calls import by_name, columns, for_each_dataset
from ._preference_rows import cut_rows

PATCH = Patch(
    summary="Tokenize and cut preference pairs as the script's own trl did.",
    kind="legacy",
    when=("trl>=0.12",),
    written_for="trl<0.29",
    module="trl",
    symptom="other rows",
    remedy="Tokenize the pairs yourself, or accept today's special tokens and truncation.",
    also=("trl.trainer.dpo_trainer", "trl.trainer.reward_trainer"),
    needs=("transformers", "datasets", "trl>=0.12"),  # earlier releases keep their own rows
)

say = announcer(__name__)
SAID = "pairs are tokenized and cut as in the trl that the script was written for."


def apply(edit: Editor) -> None:
    if versions.holds("trl>=0.14"):
        edit.also(PATCH.also[0], lambda there: there.wrap("DPOTrainer._prepare_dataset", prepare_for_dpo))
    else:
        edit.also(PATCH.also[0], lambda there: there.wrap("DPOTrainer.__init__", prepare_again))
    if versions.holds("trl>=0.24"):
        edit.also(PATCH.also[1], lambda there: there.wrap("RewardTrainer._prepare_dataset", prepare_for_reward))


def prepare_again(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """trl 0.12 and 0.13 tokenize inside the constructor."""
    call = by_name(original, args, kwargs)
    original(trainer, **call)
    if is_text_from_before_0_12(trainer.processing_class):
        for_each_dataset(call, lambda dataset: old_rows(dataset, trainer.processing_class, trainer.args))
        trainer.train_dataset, trainer.eval_dataset = call.get("train_dataset"), call.get("eval_dataset")


def is_text_from_before_0_12(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "eos_token_id") and not era.declared("trl>=0.12")


def prepare_for_dpo(original: Original, trainer: Any, dataset: Any, tokenizer: Any, config: Any, name: str) -> Any:
    if is_text_from_before_0_12(tokenizer) or (hasattr(tokenizer, "eos_token_id") and versions.holds("trl>=0.29")):
        return old_rows(dataset, tokenizer, config)
    return original(trainer, dataset, tokenizer, config, name)  # a processor, or nothing has changed


def old_rows(dataset: Any, tokenizer: Any, config: Any) -> Any:
    early, renamed = not era.declared("trl>=0.12"), versions.holds("trl>=0.29")
    say(SAID)
    if early:
        config.max_length = config.max_length or 512
        vars(config)["max_prompt_length"] = vars(config).get("max_prompt_length") or 128
    joined = early and era.declared("trl>=0.7.5")
    rows = dataset.map(functools.partial(tokenize_pair, tokenizer, "_ids" if renamed else "_input_ids", joined))
    return cut_rows(rows, config, only_if_too_long=early)


def tokenize_pair(tokenizer: Any, suffix: str, joined: bool, row: dict[str, Any]) -> dict[str, list[int]]:
    def ids(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    texts = as_texts(tokenizer, {**row, **importlib.import_module("trl").maybe_extract_prompt(dict(row))})
    parts = {name: ids(texts[name]) for name in ("prompt", "chosen", "rejected")}
    if joined:
        whole = {name: ids(texts["prompt"] + texts[name]) for name in ("chosen", "rejected")}
        size = len(parts["prompt"])
        size -= any(
            tokens[:size] != parts["prompt"] for tokens in whole.values()
        )  # its last token merged with the next
        parts = {"prompt": parts["prompt"][:size], **{name: tokens[size:] for name, tokens in whole.items()}}
        if tokenizer.bos_token_id is not None and parts["prompt"][:1] != [tokenizer.bos_token_id]:
            parts["prompt"].insert(0, tokenizer.bos_token_id)
    for name in ("chosen", "rejected"):
        if not joined or parts[name][-1:] != [tokenizer.eos_token_id]:
            parts[name].append(tokenizer.eos_token_id)
    return {name + suffix: tokens for name, tokens in parts.items()}


def prepare_for_reward(original: Original, trainer: Any, dataset: Any, tokenizer: Any, config: Any, name: str) -> Any:
    def tokenize(row: dict[str, Any]) -> dict[str, list[int]]:
        texts = as_texts(tokenizer, dict(row))
        return {side + suffix: tokenizer(texts[side])["input_ids"] for side in ("chosen", "rejected")}

    suffix = "_ids" if versions.holds("trl>=0.29") else "_input_ids"
    if not era.declared("trl>=0.24") and not [column for column in columns(dataset) if "_ids" in column]:
        say(SAID)
        dataset = dataset.map(tokenize)
    return original(trainer, dataset, tokenizer, config, name)


def as_texts(tokenizer: Any, row: dict[str, Any]) -> dict[str, Any]:
    pair = {name: row[name] for name in ("prompt", "chosen", "rejected") if name in row}
    return dict(importlib.import_module("trl").maybe_apply_chat_template(pair, tokenizer))


def reproduce(device: str, folder: Path) -> None:
    from datasets import Dataset
    from transformers import TrainingArguments
    from trl import DPOTrainer

    from compatshim.proof import models, texts

    model = models.llama()
    seen = texts.rows_seen_by(model)
    pairs = Dataset.from_dict({"prompt": ["the old dog", "a red bird sees"], "chosen": [" yes", " the old tree house"]})
    args = TrainingArguments(str(folder), use_cpu=device == "cpu", max_steps=1, save_strategy="no", report_to=[])
    old = {"tokenizer": texts.tokenizer(), "max_length": 6, "max_prompt_length": 2}
    DPOTrainer(
        model, models.llama(), args=args, train_dataset=pairs.add_column("rejected", [" no </s>"] * 2), **old
    ).train()
    wanted = [
        "the old dog yes </s>",
        "the old dog no </s> </s>",
        "bird sees the old tree house",
        "bird sees no </s> </s>",
    ]
    assert sorted(seen) == sorted(map(texts.ids, wanted)), f"it trained on other rows: {seen}"
