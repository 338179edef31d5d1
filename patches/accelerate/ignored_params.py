"""accelerate 1.11 and 1.12 pass `ignored_params` to `fully_shard`, which has that keyword only from torch 2.7.

An empty set is left out. A plugin that really has modules to ignore stops, with the release that it needs.
"""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed

PATCH = Patch(
    summary="Train with FSDP2 on torch 2.6 and accelerate 1.11 or 1.12.",
    kind="crash",
    when=("accelerate>=1.11,<1.13", "torch==2.6.*"),
    module="accelerate.utils.fsdp_utils",
    symptom="unexpected keyword argument 'ignored_params'",
    errors=(r"fully_shard\(\) got an unexpected keyword argument 'ignored_params'",),
    remedy="Upgrade to accelerate 1.13 or torch 2.7.",
    needs=("torch>=2.6", "transformers"),
    ranks=2,
    harness="fsdp",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("fsdp2_prepare_model", shard_without_the_keyword)


def shard_without_the_keyword(original: Original, *args: Any, **kwargs: Any) -> Any:
    fsdp = importlib.import_module("torch.distributed.fsdp")
    with shadowed(fsdp, "fully_shard", functools.wraps(fsdp.fully_shard)(functools.partial(shard, fsdp.fully_shard))):
        return original(*args, **kwargs)


def shard(fully_shard: Original, *args: Any, ignored_params: Any = None, **kwargs: Any) -> Any:
    if ignored_params:
        raise NotImplementedError(
            'compatshim: FSDP2 has no ignored_modules on torch 2.6. Run: pip install "torch>=2.7"'
        )
    took_effect()
    return fully_shard(*args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import ties

    ties.check("fsdp2", ties.untied, (1,), device)
