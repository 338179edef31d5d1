"""ZeRO's shards hold a few of DeepSpeed's own record classes, which `torch.load` refuses from torch 2.6.

Those, and NumPy's numbers, are allowed while a checkpoint loads. Any other object, in `client_state` too, is refused.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from .._unpickling import deepspeed_allowed

PATCH = Patch(
    summary="Resume ZeRO checkpoints under torch's weights_only default.",
    kind="crash",
    when=("deepspeed<0.16", "torch>=2.6"),
    module="deepspeed.runtime.engine",
    symptom="Weights only load failed",
    errors=("deepspeed/ >> Weights only load failed",),
    remedy="Use a torch before 2.6 with this DeepSpeed.",
    upstream=("axolotl-ai-cloud/axolotl#2610", "modelscope/ms-swift#5808"),
    needs=("transformers", "accelerate"),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("DeepSpeedEngine.load_checkpoint", allow_records)


def allow_records(original: Original, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if engine.zero_optimization():
        took_effect()
    with deepspeed_allowed():
        return original(engine, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import models, oracle, resumes, tampering

    for mode in oracle.each("zero2", "zero3"):
        resumes.deepspeed_resume(device, folder / mode, mode).require()
    if not PATCH.in_range:
        return
    engine = resumes.adam_engine(1, models.mlp())
    engine.save_checkpoint(str(folder / "foreign"), client_state={"object": tampering.Foreign()})
    with oracle.stopped("Weights only load failed", "Foreign"):
        engine.load_checkpoint(str(folder / "foreign"))
