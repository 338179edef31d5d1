"""`save_state` writes a tied weight under one of its names, and before 0.33 `load_state` insists on all of them."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed

PATCH = Patch(
    summary="Let load_state restore a model that has tied weights.",
    kind="crash",
    when=("accelerate>=0.25,<0.33",),
    module="accelerate.checkpointing",
    symptom="Missing key(s) in state_dict",
    errors=("accelerate/checkpointing.py >> in loading state_dict ... Missing key",),
    remedy="Upgrade to accelerate 0.33 or later.",
    upstream=("huggingface/accelerate#2807", "huggingface/accelerate#2875"),
    needs=("transformers",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("load_accelerator_state", load_with_all_names)


def load_with_all_names(original: Original, input_dir: Any, models: list[Any], *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for model in models:
            load = functools.partial(add_tied_names, model, model.load_state_dict)
            stack.enter_context(shadowed(model, "load_state_dict", load))
        return original(input_dir, models, *args, **kwargs)


def add_tied_names(model: Any, load_state_dict: Original, saved: dict[str, Any], **options: Any) -> Any:
    own = model.state_dict(keep_vars=True)
    by_tensor = {id(own[name]): value for name, value in saved.items() if name in own}
    tied = {
        name: by_tensor[id(tensor)] for name, tensor in own.items() if name not in saved and id(tensor) in by_tensor
    }
    if tied:
        took_effect()
    return load_state_dict({**saved, **tied} if tied else saved, **options)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import resumes

    resumes.accelerate_resume(device, folder).require()
