"""Saving a model now fails if its generation config has a setting without effect, such as `top_p` without sampling.

Many 2023 checkpoints have one, so an old script dies at its first save. It saves the config as it was loaded.
Settings that are really invalid are still refused.
"""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from compatshim import era
from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Let an old script save a generation config that has settings without effect.",
    kind="crash",
    when=("transformers>=4.37",),
    module="transformers.generation.configuration_utils",
    symptom="Fix these issues to save the configuration",
    errors=("Error: (GenerationConfig is invalid|The generation config instance is invalid)",),
    remedy="Set do_sample=True on model.generation_config, or unset the sampling settings.",
    upstream=("huggingface/transformers#28477", "huggingface/transformers#29988"),
    needs=("accelerate",),
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("GenerationConfig.save_pretrained", save_it_as_it_is)


def save_it_as_it_is(original: Original, config: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(config, *args, **kwargs)
    except ValueError as error:
        if not era.is_old() or PATCH.symptoms[0] not in str(error):
            raise
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config.validate()  # raises for what is invalid, and not just unused
    say("the generation config has settings without effect; it is saved as it is, as older releases did.")
    unchecked = type(type(config).__name__, (type(config),), {"validate": lambda self, **how: None})
    copy: Any = object.__new__(unchecked)
    vars(copy).update(vars(config))
    return original(copy, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from transformers import GenerationConfig, TrainingArguments

    from compatshim.proof import models, oracle

    TrainingArguments(str(folder), use_cpu=device == "cpu", sharded_ddp="")
    model = models.llama().to(device)
    model.generation_config.top_p = 0.6
    model.save_pretrained(folder)
    if not PATCH.in_range:  # it warns, and leaves the generation config out
        return
    saved = GenerationConfig.from_pretrained(folder)
    assert saved.top_p == 0.6 and not saved.do_sample
    model.generation_config.early_stopping = "perhaps"
    with oracle.stopped("early_stopping"):
        model.save_pretrained(folder)
