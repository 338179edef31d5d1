"""A config no longer has `pad_token_id`, `tie_word_embeddings` and other attributes, unless it sets them.

Config classes that were written for transformers 4 inherited them, and their models read them. They get them back.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from ._model_code import is_old_config, own_classes

PATCH = Patch(
    summary="Give a config class for transformers 4 the attributes that it inherited.",
    kind="crash",
    when=("transformers>=5.0",),
    module="transformers.configuration_utils",
    symptom="has no attribute 'pad_token_id'",
    errors=(
        "Config' object has no attribute '((pad|bos|eos|sep)_token_id|tie_word_embeddings|is_decoder|"
        "add_cross_attention)'",
    ),
    remedy="Set each attribute that the model reads in the config class.",
    upstream=("huggingface/transformers#43572", "InternLM/lmdeploy#4435"),
)

took_effect = marker(__name__)

UNSET = """
    bos_token_id cross_attention_hidden_size decoder_start_token_id eos_token_id finetuning_task pad_token_id prefix
    sep_token_id task_specific_params tokenizer_class
"""
OFF = "add_cross_attention is_decoder tie_encoder_decoder torchscript use_bfloat16"
INHERITED = {**dict.fromkeys(UNSET.split()), **dict.fromkeys(OFF.split(), False), "tie_word_embeddings": True}


def apply(edit: Editor) -> None:
    is_dataclass = edit.has("PreTrainedConfig.__post_init__")
    edit.wrap("PreTrainedConfig.__post_init__" if is_dataclass else "PreTrainedConfig.__init__", inherit)


def inherit(original: Original, config: Any, /, *args: Any, **kwargs: Any) -> None:
    original(config, *args, **kwargs)
    if own_classes(type(config)) and is_old_config(type(config)):
        given = (
            {"use_cache": kwargs["use_cache"]} if "use_cache" in kwargs else {}
        )  # now taken for a generation setting
        for name, value in {**INHERITED, **given}.items():
            if not hasattr(config, name):
                took_effect()
                setattr(config, name, value)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof.old_models import OldConfig

    config = OldConfig(eos_token_id=3, use_cache=False)
    assert (config.pad_token_id, config.eos_token_id, config.tie_word_embeddings) == (None, 3, True)
    assert not config.use_cache and not OldConfig(tie_word_embeddings=False).tie_word_embeddings
    config.save_pretrained(folder)
    assert OldConfig.from_pretrained(folder, pad_token_id=1).pad_token_id == 1
