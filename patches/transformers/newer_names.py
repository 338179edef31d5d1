"""peft and trl import names from releases of transformers that are newer than the ones they accept.

That also breaks `import Trainer`, which imports peft whenever it is installed. The cache classes become placeholders:
LoRA only hands them to `isinstance`, while prefix tuning builds one, and then stops with the release that it needs.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compatshim import versions
from compatshim.patch import Editor, Original, Patch

from .._lending import LentModule, Loans, placeholders, taken_from

PATCH = Patch(
    summary="Import a newer peft or trl beside an older transformers.",
    kind="crash",
    when=("transformers<4.45", "peft>=0.14 or trl>=0.10"),
    module="transformers",
    symptom="cannot import name",
    errors=(r"/(peft|trl)/ >> cannot import name '(?!{names:transformers.*}')\w+' from 'transformers",),
    remedy="Upgrade to transformers 4.45 or later.",
    upstream=("huggingface/peft#2292",),
    also=("transformers.integrations", "transformers.trainer_callback", "transformers.utils"),
    needs=("accelerate", "peft"),
)

BORROWERS = ("peft", "trl")
SINCE = {
    "transformers.Cache": "4.36",
    "transformers.DynamicCache": "4.36",
    "transformers.EncoderDecoderCache": "4.43",
    "transformers.HybridCache": "4.42",
    "transformers.LlavaForConditionalGeneration": "4.36",
    "transformers.trainer_callback.ExportableState": "4.41",
}
# A Trainer that has no such function can't train on that device or with that package.
UNSUPPORTED = (
    "is_torch_npu_available",
    "is_torch_xpu_available",
    "is_torch_mlu_available",
    "is_liger_kernel_available",
)


def never(*args: Any, **kwargs: Any) -> bool:
    return False


LOANS = Loans(
    BORROWERS,
    {
        **placeholders(SINCE),
        **{f"{home}.{name}": lambda: never for home in ("transformers", "transformers.utils") for name in UNSUPPORTED},
        "transformers.BaseImageProcessor": taken_from("transformers.image_processing_utils", "BaseImageProcessor"),
        "transformers.is_torch_xla_available": taken_from("transformers.utils", "is_torch_tpu_available"),
    },
)


def apply(edit: Editor) -> None:
    LOANS.offer(edit, ("transformers.trainer_callback", "transformers.utils"))
    LentModule("transformers.utils.deprecation", BORROWERS, {"deprecate_kwarg": renaming}).offer(edit)
    if versions.holds("transformers<4.33"):
        edit.also("transformers.integrations", nest_the_deepspeed_module)


def nest_the_deepspeed_module(edit: Editor) -> None:
    edit.add("__path__", [])  # it is still a single file, and Python looks for submodules only in a package
    edit.alias_module("transformers.integrations.deepspeed", "transformers.deepspeed")


def renaming(old_name: str, version: str, new_name: str, **_: Any) -> Callable[[Original], Original]:
    """trl uses `deprecate_kwarg` only to accept a keyword under its former name."""

    def decorate(function: Original) -> Original:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            renamed = {new_name: kwargs.pop(old_name)} if old_name in kwargs else {}
            return function(*args, **kwargs, **renamed)  # both names at once are a TypeError

        return call

    return decorate


def reproduce(device: str, folder: Path) -> None:
    import peft
    import transformers

    from compatshim.proof import models, oracle, workloads

    workloads.check("trainer", device, folder)
    if versions.holds("trl>=0.9"):
        workloads.check("sft", device, folder)
    if not (versions.holds("peft>=0.14") and versions.holds("transformers<4.36")):
        return
    assert not hasattr(transformers, "EncoderDecoderCache"), "a probe finds a class that isn't there"
    assert not isinstance((), sys.modules["peft.peft_model"].Cache)

    prefixed = peft.get_peft_model(models.llama(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with oracle.stopped("DynamicCache is really needed", 'pip install "transformers>=4.36"'):
        prefixed.to(device)(input_ids=models.tokens(2).to(device))
