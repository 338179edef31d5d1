"""torch 2.7 dropped `verbose` from its learning rate schedulers. It only printed the rate."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from compatshim import callers
from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Accept verbose= in torch's learning rate schedulers.",
    kind="crash",
    when=("torch>=2.7",),
    module="torch.optim.lr_scheduler",
    symptom="unexpected keyword argument 'verbose'",
    errors=(r"(LR|Plateau|Restarts|Scheduler).__init__\(\) got an unexpected keyword argument 'verbose'",),
    remedy="Drop the argument, and print get_last_lr() where you want the rate.",
    upstream=("pytorch/pytorch#147301",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    for name, cls in list(vars(edit.module).items()):
        if isinstance(cls, type) and issubclass(cls, edit.module.LRScheduler) and "__init__" in vars(cls):
            edit.wrap(f"{name}.__init__", drop_verbose)


def drop_verbose(original: Original, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
    if "verbose" in kwargs and callers.of_keyword().admit("verbose= of a scheduler", "torch 2.6"):
        took_effect()
        del kwargs["verbose"]
    # It came last, as in a subclass's super().__init__(optimizer, last_epoch, verbose).
    if len(args) > 2 and isinstance(args[-1], (bool, str)) and len(args) == len(inspect.signature(original).parameters):
        took_effect()
        args = args[:-1]
    original(scheduler, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    import torch
    from torch.optim import lr_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1, device=device, requires_grad=True)], lr=1.0)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, verbose=True)
    for loss in (1.0, 2.0):
        plateau.step(loss)
    decay = lr_scheduler.ExponentialLR(optimizer, 0.5, -1, False)
    optimizer.step()
    decay.step()
    assert decay.get_last_lr() == [0.25]
