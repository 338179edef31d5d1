"""`compatshim run --summary`: stays as the command's parent, to say at the end which patches took effect."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from compatshim import catalog, effects
from compatshim.cli.output import WIDTH

FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGPIPE", "SIGABRT", "SIGXCPU")
SI_KERNEL = 0x80  # Linux's mark on a signal that no process sent


def run_and_summarize(command: list[str], environment: dict[str, str]) -> int:
    with tempfile.TemporaryDirectory(prefix="compatshim-effects-") as folder:
        environment = {**environment, effects.FOLDER: folder}
        status = _supervise(command, environment) if os.name == "posix" else subprocess.call(command, env=environment)
        ids = effects.noted_in(Path(folder))
    for patch_id in ids:
        effects.mark(patch_id)  # for any `run --summary` above this one
    with contextlib.suppress(OSError):  # a terminal that has hung up must not change the status
        os.write(2, summary(ids).encode())
    if status < 0:
        _end_by(-status)
    return status if status >= 0 else 128 - status


def summary(ids: list[str]) -> str:
    files = catalog.files()
    count = {0: "no patch", 1: "1 patch"}.get(len(ids), f"{len(ids)} patches")
    lines = [f"compatshim: {count} took effect in this job{':' if ids else '.'}"]
    for patch_id in ids:
        lines.append(f"  {patch_id}")
        if patch_id in files:  # a child in another environment may have another release
            patch = catalog.declaration(files[patch_id])
            for text in (patch.summary, f"To stop needing it: {patch.remedy}"):
                parts = textwrap.wrap(text, WIDTH - 4, break_on_hyphens=False, break_long_words=False)
                lines += [f"    {part}" for part in parts]
    return "\n".join(lines) + "\n"


def _supervise(command: list[str], environment: dict[str, str]) -> int:
    """The signals stay blocked afterwards, so that a late one can't cut the summary short."""
    awaited = {signal.SIGCHLD, *(getattr(signal, name) for name in FORWARDED)}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # some systems discard one that has no handler
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    child = os.posix_spawnp(command[0], command, environment, setsigmask=before, setsigdef=ignored_by_python)
    while True:
        number, reached_the_child = _next_signal(awaited)
        if number == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
        elif not reached_the_child:
            os.kill(child, number)


def _next_signal(awaited: set[signal.Signals]) -> tuple[int, bool]:
    """A terminal sends Ctrl-C to the command too, and a second one would interrupt its clean-up."""
    if sys.platform != "linux":
        return signal.sigwait(awaited), False
    found = signal.sigwaitinfo(awaited)
    return found.si_signo, found.si_code == SI_KERNEL and found.si_signo in (signal.SIGINT, signal.SIGQUIT)


def _end_by(number: int) -> None:
    """A shell or a scheduler tells a death by a signal from any exit status."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # this core would overwrite the command's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
