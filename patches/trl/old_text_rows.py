"""SFTTrainer now turns text into other rows than it did.

Until trl 0.15 it added no EOS, and left padding tokens out of the loss. Until 0.14 it packed by joining the texts
with EOS, cutting full blocks and dropping the tail; until 0.18 it packed without regard to where texts end.
"""

from __future__ import annotations

import functools
import importlib
import sys
from pathlib import Path
from typing import Any

from compatshim import era, versions
from compatshim.patch import Editor, Original, Patch, announcer

from .._shadow import shadowed
from ._calls import by_name, columns

PATCH = Patch(
    summary="Tokenize, pad and pack SFT text as the script's own trl did.",
    kind="legacy",
    when=("trl>=0.15",),
    written_for="trl<0.19",
    module="trl.trainer.sft_trainer",
    symptom="other rows",
    remedy="Prepare the rows yourself, or accept today's EOS and packing.",
    upstream=("huggingface/trl#3091",),
    needs=("datasets",),
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("SFTTrainer.__init__", choose_the_collator)
    edit.wrap("SFTTrainer._prepare_dataset", prepare_the_old_way)


def choose_the_collator(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    call, module = by_name(original, args, kwargs), sys.modules[PATCH.module]
    if hasattr(call.get("args"), "packing_strategy"):
        call["args"].packing_strategy = "wrapped"
    with shadowed(module, "set_seed", lambda seed: None):  # an adapter was drawn from the script's own seed
        original(trainer, **call)
    packed_with_labels = trainer.args.packing and not era.declared("trl>=0.15")
    if call.get("data_collator") is None and not era.declared("trl>=0.16") and not packed_with_labels:
        transformers = importlib.import_module("transformers")
        trainer.data_collator = transformers.DataCollatorForLanguageModeling(trainer.processing_class, mlm=False)
        transformers.Trainer._set_signature_columns_if_needed(trainer)


def prepare_the_old_way(
    original: Original,
    trainer: Any,
    dataset: Any,
    tokenizer: Any,
    config: Any,
    packing: bool,
    formatter: Any,
    *rest: Any,
) -> Any:
    if era.declared("trl>=0.15") and versions.holds("trl<0.16"):
        return original(trainer, dataset, tokenizer, config, packing, formatter, *rest)
    say("text is tokenized, padded and packed as in the trl that the script was written for.")
    if era.declared("trl>=0.16"):
        return original(trainer, dataset, tokenizer, config, packing, formatter, *rest)
    if "input_ids" in columns(dataset):
        return dataset
    options = config.dataset_kwargs or {}
    length = config.max_length if versions.holds("trl>=0.16") else config.max_seq_length
    special = options.get("add_special_tokens", True)
    text_of = formatter or functools.partial(text_of_a_row, tokenizer, config.dataset_text_field)
    if packing and not era.declared("trl>=0.15"):
        sizes = {name: vars(config)[name] for name in ("num_of_sequences", "chars_per_token") if vars(config).get(name)}
        joined = {"add_special_tokens": special, "append_concat_token": options.get("append_concat_token", True)}
        return full_blocks(tokenizer, dataset, formatting_func=text_of, seq_length=length, **sizes, **joined)

    def tokenize(row: dict[str, Any]) -> dict[str, Any]:
        limit = {} if packing else {"truncation": True, "max_length": length}
        tokens = tokenizer(text_of(row), add_special_tokens=special, **limit)
        return {name: tokens[name] for name in ("input_ids", "attention_mask")}

    rows = dataset.map(tokenize, remove_columns=columns(dataset))
    strategy = ["wrapped"] if hasattr(config, "packing_strategy") else []  # at first, the only one
    return importlib.import_module("trl").pack_dataset(rows, length, *strategy) if packing else rows


def text_of_a_row(tokenizer: Any, column: str, row: dict[str, Any]) -> Any:
    if column in row:
        return row[column]
    turns = row.get("messages") or row.get("conversations")
    if turns is None and {"prompt", "completion"} <= row.keys():
        if not isinstance(row["prompt"], str):
            turns = row["prompt"] + row["completion"]
        elif era.declared("trl>=0.15"):
            return row["prompt"] + row["completion"]
        else:
            turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
    if turns is None:
        raise KeyError(f"the dataset has no column '{column}'; it has {', '.join(row)}")
    return tokenizer.apply_chat_template(turns, tokenize=False)


def full_blocks(tokenizer: Any, dataset: Any, **how: Any) -> Any:
    import datasets

    from ._old_helpers import ConstantLengthDataset

    blocks = ConstantLengthDataset(tokenizer, dataset, **how)

    def rows() -> Any:
        yield from ({name: tensor.tolist() for name, tensor in block.items()} for block in blocks)

    if isinstance(dataset, datasets.IterableDataset):
        return datasets.IterableDataset.from_generator(rows)
    if next(iter(ConstantLengthDataset(tokenizer, dataset, **how, shuffle=False)), None) is None:
        raise ValueError(f"the dataset has too few tokens for one packed block of {how['seq_length']}")
    return datasets.Dataset.from_generator(rows)


def reproduce(device: str, folder: Path) -> None:
    from datasets import Dataset
    from transformers import TrainingArguments
    from trl import SFTTrainer

    from compatshim.proof import models, oracle, texts

    stream = texts.ids(" </s> ".join([*texts.SENTENCES, ""]))
    for packing, wanted in oracle.each(
        (False, [texts.ids(sentence)[:6] for sentence in texts.SENTENCES]),
        (True, [stream[start : start + 6] for start in (0, 6, 12, 18)]),
    ):
        if packing and not PATCH.in_range:
            continue  # trl 0.12 to 0.14 pack in the old way, but in a random order
        model, data = models.llama(), Dataset.from_dict({"text": texts.SENTENCES})
        seen = texts.rows_seen_by(model)
        args = TrainingArguments(str(folder), use_cpu=device == "cpu", max_steps=1, save_strategy="no", report_to=[])
        old = {"tokenizer": texts.tokenizer(), "dataset_text_field": "text", "max_seq_length": 6, "packing": packing}
        SFTTrainer(model, args, train_dataset=data, **old).train()
        assert sorted(seen) == sorted(wanted), f"it trained on other rows: {seen}"
