"""peft 0.18.0 imports a base class from `transformers.modeling_layers`, a module that came with transformers 4.52.

It only hands the class to `isinstance`, for aLoRA. Trainer imports peft whenever it is installed, and so fails too.
"""

from __future__ import annotations

from pathlib import Path

from compatshim.patch import Editor, Patch

from .._lending import LentModule, placeholder

PATCH = Patch(
    summary="Import peft 0.18.0 before transformers 4.52.",
    kind="crash",
    when=("peft==0.18.0", "transformers<4.52"),
    module="transformers",
    symptom="No module named 'transformers.modeling_layers'",
    errors=("peft/ >> No module named 'transformers.modeling_layers'",),
    remedy="Upgrade to peft 0.18.1 or later.",
    needs=("accelerate",),
)

MODULE, BASE = "transformers.modeling_layers", "GradientCheckpointingLayer"


def apply(edit: Editor) -> None:
    LentModule(MODULE, ("peft",), {BASE: placeholder(f"{MODULE}.{BASE}", "4.52")()}).offer(edit)


def reproduce(device: str, folder: Path) -> None:
    import importlib.util

    from compatshim.proof import workloads

    workloads.check("trainer", device, folder)
    assert not (PATCH.in_range and importlib.util.find_spec(MODULE)), "a probe finds a module that isn't there"
