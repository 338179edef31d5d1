"""peft and transformers import helpers from releases of accelerate that are newer than the ones they accept.

Those for `device_map="auto"` and tensor parallelism become placeholders, which stop that use with the release it needs.
"""

from __future__ import annotations

import sys
from pathlib import Path

from compatshim.patch import Editor, Patch

from .._lending import Loans, placeholders

PATCH = Patch(
    summary="Import a newer peft or transformers beside an older accelerate.",
    kind="crash",
    when=(
        "accelerate<1.2 or transformers==4.53.0",
        "accelerate<1.4",
        "accelerate<0.32 or transformers==4.53.0 or transformers==5.0.*",
        "peft>=0.15 or transformers>=4.43,<4.45 or transformers==4.53.0 or transformers==5.0.*",
    ),
    module="accelerate",
    symptom="cannot import name",
    errors=(r"/(peft|trl|transformers)/ >> cannot import name '(?!{names:accelerate.*}')\w+' from 'accelerate",),
    remedy="Upgrade to accelerate 1.4 or later.",
    upstream=("VectorSpaceLab/OmniGen#210",),
    also=("accelerate.utils", "accelerate.utils.memory", "accelerate.utils.modeling"),
    needs=("peft", "transformers", "transformers<4.52 or torch>=2.6"),
)


def clear_device_cache(garbage_collection: bool = False) -> None:
    sys.modules["accelerate.utils.memory"].release_memory()  # it also collects garbage, which does no harm


def is_mlu_available(check_device: bool = False) -> bool:
    return False  # an accelerate without this function can't train on an MLU


LOANS = Loans(
    ("peft", "transformers", "trl"),
    {
        "accelerate.utils.memory.clear_device_cache": lambda: clear_device_cache,
        "accelerate.utils.is_mlu_available": lambda: is_mlu_available,
        **placeholders(
            {
                "accelerate.utils.modeling.get_module_size_with_ties": "1.2",
                "accelerate.utils.TorchTensorParallelPlugin": "1.4",
            }
        ),
    },
)


def apply(edit: Editor) -> None:
    LOANS.offer(edit, PATCH.also)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import workloads

    workloads.check("trainer", device, folder)
