"""trl's configs have lost `max_seq_length`, `max_prompt_length`, `torch_dtype` and some forty other fields.

Each is translated, accepted where it has no effect, or refused with its replacement. An assignment after
construction is translated too: otherwise `args.max_seq_length = 32768` raises nothing, and rows are cut at 1,024.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch

from .._fields import accept_old_fields, restore_fields
from .._options import accept_old_options, add_options
from ._old_fields import FIELDS

PATCH = Patch(
    summary="Accept the removed fields of trl's configs, by keyword, command line, JSON, YAML or assignment.",
    kind="crash",
    when=("trl>=0.18",),
    module="trl",
    symptom=("unexpected keyword argument", "conflicting option string", "Unknown arguments from config file"),
    errors=(
        r"Config.__init__\(\) got an unexpected keyword argument '{fields:(SFT|DPO|KTO|GRPO|ORPO|CPO)Config}'",
        r"(not used by the HfArgumentParser|Unknown arguments from config file): .*'(--)?{fields:\w+Config}'",
        r"'(SFT|DPO|Model)Config' object has no attribute '{fields:\w+Config}'",
    ),
    remedy="Use the fields that docs/removed.md names.",
    upstream=("stanfordnlp/dspy#9361",),
    also=(
        "trl.trainer.sft_config",
        "trl.trainer.dpo_config",
        "trl.trainer.kto_config",
        "trl.trainer.grpo_config",
        "trl.experimental.orpo.orpo_config",
        "trl.experimental.cpo.cpo_config",
        "trl.trainer.model_config",
        "trl.scripts.utils",
        "trl.scripts._hf_argparser",
    ),
    needs=("transformers", "datasets"),
)


def apply(edit: Editor) -> None:
    for module, config in zip(PATCH.also, FIELDS):
        edit.also(module, functools.partial(restore, config))
    edit.also("trl.scripts._hf_argparser", accept_old_options)


def restore(config: str, edit: Editor) -> None:
    restore_fields(edit, "trl", config, FIELDS[config])
    accept_old_fields(edit, config)
    if edit.has("TrlParser"):
        edit.wrap("TrlParser.set_defaults_with_config", add_the_recipes_old_options)


def add_the_recipes_old_options(original: Original, parser: Any, /, **recipe: Any) -> Any:
    add_options(parser, recipe)
    return original(parser, **recipe)


def reproduce(device: str, folder: Path) -> None:
    from trl import ModelConfig, SFTConfig, TrlParser

    (folder / "recipe.yaml").write_text(
        "max_seq_length: 48\nchars_per_token: 3.0\ntorch_dtype: bfloat16\nbf16: false\n"
    )
    words = ["--config", str(folder / "recipe.yaml"), "--output_dir", str(folder), "--trust_remote_code"]
    args, model = TrlParser((SFTConfig, ModelConfig)).parse_args_and_config(words)
    assert (args.max_length, model.torch_dtype, model.trust_remote_code) == (48, "bfloat16", True)
    assert getattr(model, "dtype", "bfloat16") == "bfloat16" and not ModelConfig().trust_remote_code
    assert SFTConfig(str(folder), max_seq_length=16, num_of_sequences=8, bf16=False).max_length == 16
