"""`from_pretrained` has lost `load_in_8bit`, `load_in_4bit`, `use_auth_token`, `use_flash_attention_2` and others.

Models reject them. Configs and tokenizers swallow `use_auth_token`, so the token isn't sent, and may be saved.
"""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from typing import Any

from compatshim import callers, versions
from compatshim.patch import Editor, Original, Patch, marker

from .._fields import kept, no_effect, refused, renamed

PATCH = Patch(
    summary="Accept the keywords that from_pretrained has lost.",
    kind="crash",
    when=("transformers>=4.53",),
    module="transformers.configuration_utils",
    symptom="unexpected keyword argument",
    errors=(
        "unexpected keyword argument '(load_in_[48]bit|use_flash_attention_2)'",
        "transformers/ >> unexpected keyword argument '(use_auth_token|resume_download)'",
    ),
    remedy="Pass quantization_config=BitsAndBytesConfig(...), token= and attn_implementation=.",
    upstream=("huggingface/transformers#41287",),
    also=(
        "transformers.models.auto.modeling_auto",
        "transformers.modeling_utils",
        "transformers.models.auto.configuration_auto",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.auto.processing_auto",
        "transformers.tokenization_utils_base",
        "transformers.processing_utils",
    ),
)

took_effect = marker(__name__)

CLASSES = "PreTrainedModel AutoConfig AutoTokenizer AutoProcessor PreTrainedTokenizerBase ProcessorMixin"
LAST = "transformers 4.57"
QUANTIZED = kept(False, bool, "quantization_config")
CONVERT_FIRST = refused(False, "Load it once on that release, and save it as a PyTorch checkpoint.")
KEYWORDS = {
    "from_flax": CONVERT_FIRST,
    "from_tf": CONVERT_FIRST,
    "load_in_4bit": QUANTIZED,
    "load_in_8bit": QUANTIZED,
    "resume_download": no_effect(None, "Downloads always resume."),
    "use_auth_token": renamed("token"),
    "use_flash_attention_2": kept(False, bool, "attn_implementation"),
}


def apply(edit: Editor) -> None:
    restore("PreTrainedConfig" if edit.has("PreTrainedConfig") else "PretrainedConfig", edit)
    edit.also(PATCH.also[0], restore_in_auto_models)
    for module, cls in zip(PATCH.also[1:], CLASSES.split()):
        edit.also(module, functools.partial(restore, cls))


def restore_in_auto_models(edit: Editor) -> None:
    """Each has a copy of its base class's method."""
    for name, value in list(vars(edit.module).items()):
        if name.startswith("AutoModel") and isinstance(value, type):
            restore(name, edit)


def restore(cls: str, edit: Editor) -> None:
    edit.wrap(f"{cls}.from_pretrained", functools.partial(take_old_keywords, "Model" in cls))


def lost() -> list[str]:
    return list(KEYWORDS) if versions.holds("transformers>=5.0") else ["use_flash_attention_2"]


def take_old_keywords(is_model: bool, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    given = [name for name in lost() if name in kwargs and (is_model or name in ("use_auth_token", "resume_download"))]
    # Scripts for any release pass from_tf=False, which still does nothing.
    given = [name for name in given if kwargs[name] or KEYWORDS[name] is not CONVERT_FIRST]
    if not given or not callers.of_keyword().admit(f"from_pretrained({given[0]}=...)", LAST):
        return original(*args, **kwargs)
    took_effect()
    old = {name: kwargs.pop(name) for name in given}
    for name, value in old.items():
        KEYWORDS[name].check(name, value, LAST)
    if old.get("use_auth_token") is not None and kwargs.get("token") is None:
        kwargs["token"] = old["use_auth_token"]
    if old.get("use_flash_attention_2"):
        kwargs["attn_implementation"] = "flash_attention_2"
    bits = {name: True for name in ("load_in_4bit", "load_in_8bit") if old.get(name)}
    owned = ("bnb_4bit_", "llm_int8_") if is_model and "load_in_4bit" in lost() else ()
    settings = {name: kwargs.pop(name) for name in list(kwargs) if name.startswith(owned)}
    if bits and kwargs.get("quantization_config") is None:
        kwargs["quantization_config"] = importlib.import_module("transformers").BitsAndBytesConfig(**bits, **settings)
        if kwargs.get("torch_dtype") is None:
            kwargs.setdefault("dtype", "float16")  # what bitsandbytes models were loaded in
    return original(*args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from compatshim.proof import models, oracle, texts

    models.llama().save_pretrained(folder)
    old = {"load_in_8bit": False, "use_auth_token": "secret", "use_flash_attention_2": False, "resume_download": True}
    loaded = AutoModelForCausalLM.from_pretrained(folder, **old).to(device)
    assert oracle.distance(oracle.weights(loaded), oracle.weights(models.llama())) == 0
    if "use_auth_token" not in lost():
        return
    texts.tokenizer().save_pretrained(folder)
    AutoTokenizer.from_pretrained(folder, use_auth_token="secret").save_pretrained(folder)
    assert "secret" not in (folder / "tokenizer_config.json").read_text()
    with oracle.stopped("from_tf", "4.57"):
        AutoModelForCausalLM.from_pretrained(folder, from_tf=True)
