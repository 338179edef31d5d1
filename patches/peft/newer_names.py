"""transformers 5 imports `PeftMixedModel` whenever peft is installed, although peft has it only from 0.7.

Trainer only hands it to `isinstance`, so a placeholder does.
"""

from __future__ import annotations

from pathlib import Path

from compatshim.patch import Editor, Patch

from .._lending import Loans, placeholders

PATCH = Patch(
    summary="Import transformers 5 beside a peft older than 0.7.",
    kind="crash",
    when=("peft<0.7", "transformers>=5"),
    module="peft",
    symptom="cannot import name 'PeftMixedModel'",
    errors=("cannot import name 'PeftMixedModel' from 'peft",),
    remedy="Upgrade to peft 0.7 or later.",
    needs=("accelerate",),
)

LOANS = Loans(("transformers", "trl"), placeholders({"peft.PeftMixedModel": "0.7"}))


def apply(edit: Editor) -> None:
    LOANS.offer(edit)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import workloads

    workloads.check("trainer", device, folder)
