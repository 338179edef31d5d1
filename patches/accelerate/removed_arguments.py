"""accelerate 1.0 moved four data loader arguments into `DataLoaderConfiguration`, and dropped some old names.

Three of them now raise. `split_batches=` is still accepted, but ignored, which multiplies the batch by the ranks.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
from pathlib import Path
from typing import Any

from compatshim import callers
from compatshim.patch import Editor, Original, Patch, marker

from .._fields import kept, refused, renamed
from .._members import restore_members

PATCH = Patch(
    summary="Accept Accelerator(dispatch_batches=, split_batches=, ...), use_fp16 and DistributedType.TPU.",
    kind="crash",
    when=("accelerate>=1.0",),
    module="accelerate.accelerator",
    symptom="unexpected keyword argument 'dispatch_batches'",
    errors=(
        "Accelerator.*unexpected keyword argument '{keywords:Accelerator}'",
        "DistributedType >> AttributeError: TPU$",
        "'(Accelerator|AcceleratorState|DistributedType)' (object )?has no attribute '(use_fp16|TPU)'",
    ),
    remedy="Pass dataloader_config=DataLoaderConfiguration(...).",
    upstream=("huggingface/accelerate#3098", "huggingface/transformers#34699"),
    also=("accelerate.state", "accelerate.utils.dataclasses"),
)

took_effect = marker(__name__)

LAST = "accelerate 0.34"
FOR_THE_LOADER = ("dispatch_batches", "even_batches", "split_batches", "use_seedable_sampler")
KEYWORDS = {
    **{name: kept(None, bool, "dataloader_config") for name in FOR_THE_LOADER},
    "ipex_plugin": refused(None, "torch has taken over IPEX's optimizations; drop the argument."),
    "logging_dir": renamed("project_dir"),
}
USE_FP16 = {"use_fp16": property(lambda self: self.mixed_precision != "no")}  # it was true for bf16 too


def apply(edit: Editor) -> None:
    edit.wrap("Accelerator.__init__", take_old_keywords)
    restore_members(edit, "Accelerator", LAST, USE_FP16)
    edit.also("accelerate.state", lambda there: restore_members(there, "AcceleratorState", LAST, USE_FP16))
    edit.also(PATCH.also[1], lambda there: restore_members(there, "DistributedType", LAST, {"TPU": Xla()}))


class Xla:
    def __get__(self, instance: object, owner: Any) -> Any:
        return owner.XLA


def take_old_keywords(original: Original, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    given = [name for name in KEYWORDS if name in kwargs]
    if given and (given == ["split_batches"] or callers.of_keyword().admit(f"Accelerator({given[0]}=...)", LAST)):
        old = {name: value for name in given if (value := kwargs.pop(name)) is not None}
        if given != ["split_batches"] or old.get("split_batches"):
            took_effect()
        KEYWORDS["ipex_plugin"].check("ipex_plugin", old.get("ipex_plugin"), "accelerate 0.19")
        call = inspect.signature(original).bind(accelerator, *args, **kwargs).arguments
        if "logging_dir" in old:
            call.setdefault("project_dir", old["logging_dir"])
        config = call.get("dataloader_config") or sys.modules["accelerate.accelerator"].DataLoaderConfiguration()
        call["dataloader_config"] = dataclasses.replace(config, **{k: old[k] for k in FOR_THE_LOADER if k in old})
        args, kwargs = (), dict(list(call.items())[1:])
    original(accelerator, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from accelerate import Accelerator, DataLoaderConfiguration, DistributedType

    config = DataLoaderConfiguration(use_seedable_sampler=True)
    old = {"dispatch_batches": False, "split_batches": True, "even_batches": False}
    accelerator = Accelerator(cpu=device == "cpu", dataloader_config=config, **old)
    assert {name: getattr(accelerator, name) for name in old} == old and accelerator.use_seedable_sampler
    assert not (PATCH.in_range and config.split_batches), "the script's own config was changed"
    assert Accelerator(cpu=device == "cpu", split_batches=True).split_batches
    assert DistributedType.TPU is DistributedType.XLA and not accelerator.use_fp16
