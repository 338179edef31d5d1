"""trl moved its trainers' keywords into their configs, renamed `tokenizer`, and now wants those configs.

Plain `TrainingArguments` become the trainer's config, field by field, and the old keywords are set on it. A keyword
that is None counts as not given. `create_model_card` hands Trainer's old keywords to Trainer.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

from compatshim import callers, era, versions
from compatshim.patch import Editor, Original, Patch, marker

from .._fields import old_fields
from .._removed import is_gone, last_releases
from ._calls import by_name, is_defined_in
from ._old_fields import KEYWORDS, ON_THE_TRAINER, TO_THE_CONFIG
from ._preference_rows import PROMPT_SIDE

PATCH = Patch(
    summary="Accept the keywords that trl's trainers have lost, and plain TrainingArguments.",
    kind="crash",
    when=("trl>=0.9",),
    module="trl",
    symptom=("unexpected keyword argument", "Please use `DPOConfig`", "has no attribute 'model_init_kwargs'"),
    errors=(
        r"(SFT|DPO|Reward|KTO|ORPO|CPO)Trainer.__init__\(\) got an unexpected keyword argument "
        r"'{keywords:(?!Seq2)\w+Trainer}'",
        r"create_model_card\(\) got an unexpected keyword argument",
        "Please use `DPOConfig`|'TrainingArguments' object has no attribute '(model_init_kwargs|padding_value)'",
    ),
    remedy="Set them on SFTConfig, DPOConfig or RewardConfig, and pass processing_class.",
    upstream=("huggingface/trl#2853", "huggingface/trl#2162"),
    also=(
        "trl.trainer.sft_trainer",
        "trl.trainer.dpo_trainer",
        "trl.trainer.reward_trainer",
        "trl.trainer.kto_trainer",
        "trl.trainer.orpo_trainer",
        "trl.trainer.cpo_trainer",
        "trl.experimental.kto.kto_trainer",
        "trl.experimental.orpo.orpo_trainer",
        "trl.experimental.cpo.cpo_trainer",
    ),
    needs=("transformers>=4.36", "datasets"),  # before, a model card needs the network
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    for module in PATCH.also:
        edit.also(module, restore)


def restore(edit: Editor) -> None:
    for trainer in filter(functools.partial(is_defined_in, edit.module), KEYWORDS):
        edit.wrap(f"{trainer}.__init__", functools.partial(take_old_keywords, trainer))
        edit.wrap(f"{trainer}.create_model_card", write_trainers_card)


def take_old_keywords(name: str, original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    call, old = by_name(original, args, kwargs), {}
    for keyword, last in last_releases("keywords", name).items():
        if (
            keyword in call
            and is_gone("trl", last)
            and callers.of_keyword().admit(f"{name}({keyword}=...)", f"trl {last}")
        ):
            took_effect()
            KEYWORDS[name][keyword].check(keyword, call[keyword], f"trl {last}")
            old[keyword] = call.pop(keyword)
    old = {keyword: value for keyword, value in old.items() if value is not None}
    config_class = getattr(sys.modules[inspect.unwrap(original).__module__], name.replace("Trainer", "Config"))
    settings = {keyword: value for keyword, value in old.items() if KEYWORDS[name][keyword] is TO_THE_CONFIG}
    if needs_a_config(name, call.get("args"), config_class, settings):
        took_effect()
        call["args"] = as_config(call.get("args"), config_class)
    for keyword, value in settings.items():
        set_on(call["args"], keyword, value)
    if "tokenizer" in old:
        call["processing_class"] = old["tokenizer"]
    use_todays_dtype_key(getattr(call.get("args"), "model_init_kwargs", None))
    original(trainer, **call)
    vars(trainer).update(
        {keyword: value for keyword, value in old.items() if KEYWORDS[name][keyword] is ON_THE_TRAINER}
    )


def needs_a_config(trainer: str, args: Any, config_class: type, settings: dict[str, Any]) -> bool:
    if args is None or isinstance(args, config_class):
        return args is None and bool(settings)
    if trainer == "RewardTrainer" and versions.holds("trl<0.10"):
        return False  # it still takes the plain class
    if trainer != "SFTTrainer":  # which still takes the plain class
        era.note(f"{trainer}(args=TrainingArguments(...))", "trl 0.8" if trainer == "DPOTrainer" else "trl 0.12")
    converts_it = trainer == "SFTTrainer" and not era.is_old() and versions.holds("trl>=0.9.3")
    return dataclasses.is_dataclass(args) and not converts_it


def as_config(args: Any, config_class: Any) -> Any:
    """It keeps every value of `args`, with TrainingArguments' defaults, and the fields of a script's own subclass."""
    if args is None:
        args = importlib.import_module("transformers").TrainingArguments("tmp_trainer")
    known = {field.name for field in dataclasses.fields(config_class) if field.init}
    own = {field.name: vars(args).get(field.name) for field in dataclasses.fields(args) if field.init}
    config = config_class(**{name: value for name, value in own.items() if name in known and value is not None})
    for name, value in vars(args).items():
        if name not in vars(config) and value is not None:
            set_on(config, name, value)
    return config


def set_on(config: Any, name: str, value: Any) -> None:
    if name == "loss_type" and isinstance(value, str) and isinstance(config.loss_type, list):
        value = [value]
    if name == "truncation_mode":
        setattr(config, PROMPT_SIDE, value)
    if name == "max_seq_length" and name not in old_fields(type(config)) and hasattr(config, "max_length"):
        name = "max_length"  # in between, it was read only at construction
    setattr(config, name, value)


def use_todays_dtype_key(settings: Any) -> None:
    """trl loads in float32 unless it finds `dtype`, and the arguments can be written as JSON only with that key."""
    if isinstance(settings, dict) and "torch_dtype" in settings and versions.holds("trl>=0.23"):
        took_effect()
        dtype = settings.pop("torch_dtype")
        if dtype is not None:
            settings.setdefault("dtype", dtype)


def write_trainers_card(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.keys() <= inspect.signature(original).parameters.keys():
        return original(trainer, *args, **kwargs)
    took_effect()
    return importlib.import_module("transformers").Trainer.create_model_card(trainer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from datasets import Dataset
    from transformers import TrainingArguments
    from trl import DPOTrainer, SFTTrainer

    from compatshim.proof import models, texts

    args = TrainingArguments(str(folder), use_cpu=device == "cpu", max_steps=2, logging_steps=1, report_to=[])
    model, data = models.llama(), Dataset.from_dict({"story": texts.SENTENCES})
    seen = texts.rows_seen_by(model)
    old = {"tokenizer": texts.tokenizer(), "dataset_text_field": "story", "max_seq_length": 3, "packing": None}
    trainer = SFTTrainer(model, args, train_dataset=data, **old)
    trainer.train()
    trainer.create_model_card(finetuned_from="a-base-model")
    assert sorted(row[:2] for row in seen[:4]) == sorted(texts.ids(sentence)[:2] for sentence in texts.SENTENCES)
    assert max(map(len, seen)) == 3 and "a-base-model" in (folder / "README.md").read_text()

    pairs = Dataset.from_dict({"prompt": texts.SENTENCES, "chosen": [" yes"] * 4, "rejected": [" no"] * 4})
    trainer = DPOTrainer(
        models.llama(),
        models.llama(),
        args=args,
        beta=0.5,
        loss_type="hinge",
        train_dataset=pairs,
        tokenizer=old["tokenizer"],
    )
    trainer.train()
    first, second = trainer.state.log_history[:2]
    moved = second["logps/chosen"] - first["logps/chosen"]
    assert abs(first["loss"] - 1) < 1e-4 and abs(second["rewards/chosen"] / moved - 0.5) < 0.01
