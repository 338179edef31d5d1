"""To start ranks on other machines, `deepspeed` forwards only the variables whose names it knows.

`PYTHONPATH` is among them, so `compatshim run` reaches every rank, but `COMPATSHIM_*` is not. The ranks would train
with the default patches, whatever was enabled, disabled or declared.
"""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

from compatshim import effects, settings
from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Give the COMPATSHIM_* variables to the ranks that `deepspeed` starts on other machines.",
    kind="silent",
    when=("deepspeed>=0.12",),
    module="deepspeed.launcher.multinode_runner",
    symptom="did not reach the other machine",
    remedy="List the variables in .deepspeed_env, one NAME=value a line.",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("MultiNodeRunner.__init__", export_the_settings)


def export_the_settings(original: Original, runner: Any, *args: Any, **kwargs: Any) -> None:
    """Not through `add_export`: older releases never quote, and newer ones also quote for MPI, which runs no shell."""
    original(runner, *args, **kwargs)
    if runner.name == "slurm":  # it exports everything, and would split a value at its commas
        return
    variables = settings.for_children()
    for name, value in variables.items():
        runner.exports[name] = shlex.quote(value) if runner.name == "pdsh" else value
    if chosen := sorted(variables.keys() - {effects.FOLDER}):
        say(f"the other machines get {', '.join(chosen)} too.")


# Each starts nothing, and prints the variables that it was asked to set.
STAND_INS = {
    "pdsh": 'for word; do case $word in export*) env -i /bin/sh -c "$word /usr/bin/env";; esac; done',
    "mpirun": 'while [ $# -gt 0 ]; do [ "$1" = -x ] && printf "%s\\n" "$2"; shift; done',
    "ompi_info": ":",
}


def reproduce(device: str, folder: Path) -> None:
    from deepspeed.launcher import runner

    seen, hosts = folder / "seen", folder / "hostfile"
    for name, script in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/sh\n{{ {script}; }} > {shlex.quote(str(seen))}\n")
        (folder / name).chmod(0o755)
    hosts.write_text("localhost slots=1\n")
    given = {"COMPATSHIM_ENABLE": "peft.*, trl.old_*", "COMPATSHIM_RANK_WAIT": "7"}
    os.environ.update(given, PATH=f"{folder}{os.pathsep}{os.environ['PATH']}")
    for launcher in ("pdsh", "openmpi"):
        options = ["--force_multi", "--no_ssh_check", "--master_addr=127.0.0.1", f"--launcher={launcher}"]
        runner.main([f"--hostfile={hosts}", *options, "train.py"])
        there = seen.read_text().splitlines()
        seen.unlink()
        for name, value in given.items():
            assert f"{name}={value}" in there, f"{name} did not reach the other machine through {launcher}"
