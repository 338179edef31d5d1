"""`compatshim run -- COMMAND`: run a command with every Python below it activated."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
from pathlib import Path

import compatshim
from compatshim import settings
from compatshim.cli.output import AddParser, CommandError

AUTOLOAD = str(Path(compatshim.__file__).resolve().parent / "autoload")


def register(add_parser: AddParser) -> None:
    parser = add_parser(
        "run",
        usage="compatshim run [--written-for SPEC] [--summary] -- COMMAND...",
        help="run a command with every Python child activated",
    )
    parser.add_argument("--written-for", metavar="SPEC", help="the script's own versions: pins, or a requirements file")
    parser.add_argument("--summary", action="store_true", help="end with the patches that took effect")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: torchrun --nproc_per_node 2 train.py")
    parser.set_defaults(handler=run)


def run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        raise CommandError("run needs a command, as in `compatshim run -- python train.py`", status=2)
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    path = [AUTOLOAD, *(entry for entry in inherited if entry != AUTOLOAD)]
    environment = dict(os.environ)
    if not settings.switched_off():  # DeepSpeed would take the path to other machines, and leave the switch behind
        environment["PYTHONPATH"] = os.pathsep.join(path)
    if options.written_for is not None and not options.written_for.strip():
        raise CommandError("--written-for is empty; give pins or a requirements file", status=2)
    environment.update(settings.for_children(options.written_for))
    try:
        if options.summary:
            from compatshim.cli.summary import run_and_summarize

            return run_and_summarize(command, environment)
        if os.name != "posix":
            return subprocess.call(command, env=environment)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)  # the command takes over this process, signals and exit status
    except FileNotFoundError:
        raise CommandError(f"command not found: {command[0]}", status=127) from None
    except OSError as error:
        raise CommandError(f"cannot run {command[0]}: {error.strerror}", status=126) from None
