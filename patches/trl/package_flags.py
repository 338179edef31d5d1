"""transformers 5.3 made `_is_package_available` always return a pair, and `(False, None)` is true.

trl then takes every optional package for installed, and imports it. Only trl's copy is changed back.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Let trl see which optional packages are missing, on transformers 5.3 and later.",
    kind="crash",
    when=("trl>=0.11,<0.29", "transformers>=5.3"),
    module="trl.import_utils",
    symptom="No module named",
    errors=("trl/ >> No module named '(mergekit|llm_blender|weave|vllm|vllm_ascend)'",),
    remedy="Upgrade to trl 0.29 or later.",
    upstream=("modelscope/ms-swift#9770", "huggingface/trl#5129"),
    needs=("accelerate", "peft"),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("_is_package_available", answer_as_asked)
    for name, value in list(vars(edit.module).items()):
        if name.endswith("_available") and isinstance(value, tuple):
            edit.replace(name, value[0])
            if not value[0]:
                took_effect()


def answer_as_asked(original: Original, pkg_name: str, return_version: bool = False) -> Any:
    answer = original(pkg_name, return_version)
    return answer if return_version else answer[0]


def reproduce(device: str, folder: Path) -> None:
    from transformers.utils.import_utils import _is_package_available

    from compatshim.proof import workloads

    workloads.check("dpo", device, folder)
    assert not PATCH.in_range or _is_package_available("torch")[0] is True, "transformers itself needs the pair"
