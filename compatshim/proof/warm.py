"""A process that has imported torch and nothing else, and forks each run. That import is over half of a run's time."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

PRELOADED = ("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint")


class WarmProcess:
    """It serves one run at a time, and stands in for that run's Popen."""

    def __init__(self, environment: dict[str, str]) -> None:
        command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
        settings = {**environment, "COMPATSHIM": "off"}
        self._server: Any = subprocess.Popen(
            command, env=settings, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )
        self.pid = 0
        self.returncode: int | None = None

    def start(self, job: str, folder: Path, environment: dict[str, str]) -> bool:
        """False if the server is gone, as where torch can't be imported."""
        with contextlib.suppress(OSError, ValueError):
            self._server.stdin.write(json.dumps([job, str(folder), environment]).encode() + b"\n")
            self.pid, self.returncode = int(self._server.stdout.readline()), None
            return True
        return False

    def poll(self) -> int | None:
        if self.returncode is None and select.select([self._server.stdout], [], [], 0)[0]:
            self.wait()
        return self.returncode

    def wait(self) -> None:
        self.returncode = int(self._server.stdout.readline() or 1)

    def close(self) -> None:
        self._server.kill()
        self._server.communicate()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for module in PRELOADED:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    gc.freeze()
    for request in sys.stdin:
        pid = os.fork()
        if pid == 0:
            replies.close()
            _become(*json.loads(request))
        print(pid, file=replies)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=replies)


def _become(job: str, folder: str, environment: dict[str, str]) -> None:
    from compatshim import trigger
    from compatshim.proof import child

    os.setsid()
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open("output", os.O_WRONLY | os.O_APPEND), stream)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[0], tempfile.tempdir = folder, None
    trigger.arm()
    child.run(job)


if __name__ == "__main__":
    serve()
