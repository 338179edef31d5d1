"""trl's two diffusion trainers, which share their set-up, their saving and their faults."""

from __future__ import annotations

from compatshim.patch import Editor
from compatshim.wrapping import Hook

TRAINERS = {"trl.trainer.ddpo_trainer": "DDPOTrainer", "trl.trainer.alignprop_trainer": "AlignPropTrainer"}


def wrap_both(edit: Editor, **hooks: Hook) -> None:
    def wrap_methods(edit: Editor) -> None:
        for method, hook in hooks.items():
            edit.wrap(f"{TRAINERS[edit.module.__name__]}.{method}", hook)

    for module in TRAINERS:
        edit.also(module, wrap_methods)
