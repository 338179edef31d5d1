"""torch 2.4 renamed its elastic agent's logger and dropped a socket helper, and DeepSpeed imports both.

accelerate imports DeepSpeed whenever it is installed, so this also stops scripts that never use it.
"""

from __future__ import annotations

from pathlib import Path

from compatshim.patch import Editor, Patch

from .._lending import Loans, taken_from

PATCH = Patch(
    summary="Import a DeepSpeed older than 0.14.4 on torch 2.4 and later.",
    kind="crash",
    when=("deepspeed<0.14.4", "torch>=2.4"),
    module="torch.distributed.elastic.agent.server.api",
    symptom="from 'torch.distributed.elastic.agent.server.api'",
    errors=("cannot import name '(log|_get_socket_with_port)' from 'torch.distributed.elastic",),
    remedy="Upgrade to DeepSpeed 0.14.4 or later.",
    upstream=("deepspeedai/DeepSpeed#5337",),
    needs=("accelerate", "peft", "transformers", "deepspeed>=0.13.5"),
    ranks=2,
    harness="deepspeed",
)

SOCKETS = "torch.distributed.elastic.utils.distributed"
LOANS = Loans(
    ("deepspeed",),
    {
        f"{PATCH.module}.log": taken_from(PATCH.module, "logger"),
        f"{PATCH.module}._get_socket_with_port": taken_from(SOCKETS, "get_socket_with_port"),
    },
)


def apply(edit: Editor) -> None:
    LOANS.offer(edit)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import workloads

    workloads.check("zero2", device, folder)
