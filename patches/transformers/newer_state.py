"""Every key of `trainer_state.json` is passed to `TrainerState`, so one that a later release added ends the resume."""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Resume from a trainer_state.json that a later transformers wrote.",
    kind="crash",
    when=("transformers>=4.30",),
    module="transformers.trainer_callback",
    symptom="got an unexpected keyword argument",
    errors=(r"TrainerState.__init__\(\) got an unexpected keyword argument",),
    remedy="Resume with the release that wrote the checkpoint.",
    upstream=("hiyouga/LlamaFactory#4406",),
    needs=("torch",),
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("TrainerState.load_from_json", load_known_keys)


def load_known_keys(original: Original, cls: Any, json_path: str) -> Any:
    try:
        return original(cls, json_path)
    except TypeError:
        saved, known = json.loads(Path(json_path).read_text(encoding="utf-8")), inspect.signature(cls).parameters
        if not isinstance(saved, dict) or not {"global_step", "log_history"} <= saved.keys():
            raise  # some other file: without its keys the run would start from step 0
    unknown = sorted(saved.keys() - known.keys())
    callbacks = " Callbacks, such as early stopping, start afresh." if "stateful_callbacks" in unknown else ""
    say(f"this release doesn't know {', '.join(unknown)} in {json_path}, and resumes without.{callbacks}")
    return cls(**{key: value for key, value in saved.items() if key in known})


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import oracle, resumes

    def as_a_later_release(checkpoint: Path) -> None:
        path = checkpoint / "trainer_state.json"
        path.write_text(json.dumps({**json.loads(path.read_text()), "best_global_step": None, "added_later": 3}))

    with oracle.told("added_later", "trainer_state.json"):
        resumes.trainer_resume(device, folder, stops=[1], max_steps=2, tamper=as_a_later_release).require()
    assert "added_later" in (folder / "checkpoint-1/trainer_state.json").read_text(), "the file was rewritten"
