"""SFTTrainer now refuses or misreads much of what older scripts give it.

For an old script it again takes: a list or a torch Dataset; a `formatting_func` that maps a batch to a list; a
collator that makes its own labels, also with packing; a text column beside a `prompt` column; rows that are already
tokenized, uncut; a PeftModel together with a `peft_config`; and an adapter on `lm_head` or a model with its own
code, whose loss then comes from the model's own `forward`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from pathlib import Path
from typing import Any

from compatshim import era, versions
from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed
from ._calls import by_name, columns, for_each_dataset, is_peft

PATCH = Patch(
    summary="Give SFTTrainer an old script's datasets, formatting function, collator and model.",
    kind="crash",
    when=("trl>=0.15",),
    module="trl.trainer.sft_trainer",
    symptom=(
        "can only concatenate",
        "has no attribute 'endswith'",
        "together with a `peft_config`",
        "other rows",
        "string index out of range",
    ),
    errors=(
        "sft_trainer.py >> has no attribute 'endswith'|together with a `peft_config`|must be a `Dataset`|adapter "
        "to `lm_head`",
    ),
    remedy="Pass a datasets.Dataset with one text column, and a formatting_func for one row.",
    upstream=("huggingface/trl#3583", "huggingface/trl#3147"),
    needs=("datasets", "peft"),
)

took_effect = marker(__name__)

OWN_FORWARD = "_loss_from_the_models_forward"


def apply(edit: Editor) -> None:
    edit.wrap("SFTTrainer.__init__", adapt_the_inputs)
    edit.wrap("SFTTrainer._prepare_dataset", leave_the_labels_to_the_collator)
    edit.wrap("SFTTrainer.compute_loss", use_the_models_forward)


def adapt_the_inputs(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    if not era.is_old():
        return original(trainer, *args, **kwargs)  # type: ignore[no-any-return]
    call, module = by_name(original, args, kwargs), sys.modules[PATCH.module]
    if is_peft(call.get("model")):
        if call.get("peft_config") is not None:
            took_effect()
        call["peft_config"] = None
    early = era.predates("trl<0.20") and isinstance(call.get("args"), module.SFTConfig)
    ready = {name: call.get(name) for name in ("train_dataset", "eval_dataset") if is_ready_made(call.get(name), name)}
    stand_in = importlib.import_module("datasets").Dataset.from_dict({"input_ids": [[0, 0]]})
    if ready:
        took_effect()
    call.update({name: stand_in if name == "train_dataset" else None for name in ready})
    if early:
        adapt_the_data(call, ready)
    with contextlib.ExitStack() as stack:
        if hasattr(module, "add_fused_lm_head") and needs_its_own_forward(call):
            took_effect()
            vars(trainer)[OWN_FORWARD] = True
            stack.enter_context(shadowed(module, "add_fused_lm_head", lambda *args, **kwargs: None))
            stack.enter_context(shadowed(module, "BaseTunerLayer", ()))  # that check guards only the fused head
        vars(trainer)["_has_its_own_collator"] = early and call.get("data_collator") is not None
        original(trainer, **call)
    vars(trainer).update(ready)
    if early and (call.get("data_collator") is not None or ready):
        took_effect()
        importlib.import_module("transformers").Trainer._set_signature_columns_if_needed(trainer)


def is_ready_made(dataset: Any, name: str) -> bool:
    """Anything but a dataset of the datasets package went to the collator as it was."""
    if dataset is None or isinstance(dataset, dict):
        return dataset is None and name == "train_dataset"
    return not any(cls.__module__.startswith("datasets.") for cls in type(dataset).__mro__)


def adapt_the_data(call: dict[str, Any], ready: dict[str, Any]) -> None:
    config, formatter, tokenizer = call["args"], call.get("formatting_func"), call.get("processing_class")
    names = columns(call["train_dataset"])
    if "input_ids" in names:
        config.packing = config.packing and not ready
        if vars(config).get("max_seq_length") is None and config.max_length == 1024 and not config.packing:
            took_effect()
            config.max_length = None
    elif formatter is not None:
        took_effect()
        for_each_dataset(call, functools.partial(formatted, formatter, config.dataset_text_field))
        call["formatting_func"] = None
    elif config.dataset_text_field in names and {"prompt", "messages"} & {*names} and "completion" not in names:
        took_effect()
        for_each_dataset(call, lambda dataset: dataset.select_columns([config.dataset_text_field]))
    if vars(config).get("max_seq_length") is None and config.max_length == 1024:
        config.max_length = min(1024, getattr(tokenizer, "model_max_length", 1024))
        if config.max_length < 1024:
            took_effect()
    if config.packing and call.get("data_collator") is not None and hasattr(config, "packing_strategy"):
        config.packing_strategy = "wrapped"


def formatted(formatter: Any, column: str, dataset: Any) -> Any:
    """Without packing, the function took a batch. Given one row, such a function raises or returns a list."""
    if "input_ids" in columns(dataset):
        return dataset
    try:
        batched = isinstance(formatter(dict(next(iter(dataset)))), list)
    except (TypeError, IndexError, KeyError, AttributeError, ValueError):
        batched = True
    return dataset.map(lambda rows: {column: formatter(rows)}, batched=batched, remove_columns=columns(dataset))


def leave_the_labels_to_the_collator(original: Original, trainer: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    if (
        versions.holds("trl==0.15.0") and era.is_old() and "input_ids" in columns(dataset)
    ):  # it would tokenize them again
        return dataset
    prepared = original(trainer, dataset, *args, **kwargs)
    packing = args[2] if len(args) > 2 else kwargs.get("packing")
    if not vars(trainer).get("_has_its_own_collator") or packing or getattr(trainer, "completion_only_loss", False):
        return prepared
    return prepared.remove_columns([*{"labels"} & {*columns(prepared)} - {*columns(dataset)}])


def needs_its_own_forward(call: dict[str, Any]) -> bool:
    model: Any = None if isinstance(call.get("model"), str) else call.get("model")
    adapter = call.get("peft_config")
    base = model.get_base_model() if is_peft(model) else model
    head = model.get_output_embeddings() if model is not None else None
    adapts_the_head = hasattr(head, "base_layer") or "lm_head" in (getattr(adapter, "target_modules", None) or ())
    return adapts_the_head or (base is not None and not type(base).__module__.startswith("transformers."))


def use_the_models_forward(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if OWN_FORWARD in vars(trainer):
        return importlib.import_module("transformers").Trainer.compute_loss(trainer, *args, **kwargs)
    return original(trainer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import DataCollatorForLanguageModeling, TrainingArguments
    from trl import SFTTrainer

    from compatshim.proof import models, oracle, texts

    def numbered(batch: dict[str, list[str]]) -> list[str]:
        return [f"{batch['prompt'][row]} {batch['answer'][row]} </s>" for row in range(len(batch["prompt"]))]

    tokenizer = texts.tokenizer()
    wanted = [texts.ids(f"{sentence} yes </s>") for sentence in texts.SENTENCES]
    questions = Dataset.from_dict({"prompt": texts.SENTENCES, "answer": ["yes"] * 4})
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    for inputs in oracle.each(
        {"train_dataset": questions, "formatting_func": numbered},
        {"train_dataset": [{"input_ids": row} for row in wanted], "data_collator": collator},
        {"train_dataset": questions.add_column("text", numbered(questions[:])), "data_collator": collator},
    ):
        if isinstance(inputs["train_dataset"], list) and not PATCH.in_range:
            continue  # trl 0.14 takes only a torch Dataset
        model = models.with_lora(models.llama(), target_modules=["q_proj", "lm_head"], task_type="CAUSAL_LM")
        loss = model(**collator([{"input_ids": row} for row in wanted])).loss.item()
        seen = texts.rows_seen_by(model)
        args = TrainingArguments(str(folder), use_cpu=device == "cpu", max_steps=1, save_strategy="no", report_to=[])
        trainer = SFTTrainer(model, args, tokenizer=tokenizer, packing=False, peft_config=LoraConfig(), **inputs)
        trainer.model_accepts_loss_kwargs &= versions.holds("transformers>=5")  # before, Trainer miscounts the labels
        trained = trainer.train()
        assert sorted(seen) == sorted(wanted), f"it trained on other rows: {seen}"
        assert abs(trained.training_loss - loss) < 1e-3
