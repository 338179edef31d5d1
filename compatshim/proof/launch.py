"""Runs a function in fresh processes: offline, in a scratch folder, with a time limit."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compatshim import effects
from compatshim.proof.warm import WarmProcess

NOT_RUN = 77  # the child's exit status when the device is absent
OUTPUT_KEPT = 20_000
# The caller's job must not leak into a reproducer.
DROPPED_PREFIXES = ("ACCELERATE_", "COMPATSHIM", "FSDP_", "MASTER_", "OMPI_", "PMI_", "SLURM_", "TORCHELASTIC_")
DROPPED_NAMES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "PYTHONOPTIMIZE",
    "PYTHONWARNINGS",
)
QUIET_AND_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "MKL_NUM_THREADS": "1",
    "NVIDIA_TF32_OVERRIDE": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "WANDB_MODE": "disabled",
}


@dataclass(frozen=True)
class Job:
    target: str  # "module:function", called as function(device, folder)
    device: str = "cpu"
    ranks: int = 0
    harness: str = ""
    preload: tuple[str, ...] = ()  # modules to import once, before the ranks fork


@dataclass(frozen=True)
class Outcome:
    passed: bool
    error: str  # exception messages only: a traceback would also quote the source of asserts that held
    output: str
    not_run: bool = False
    took_effect: tuple[str, ...] = ()  # on any rank

    @property
    def headline(self) -> str:
        return next(iter(self.error.strip().splitlines()), "no message")[:200]


def launch(
    job: Job,
    variables: dict[str, str],
    timeout: float,
    stop: threading.Event | None = None,
    warm: WarmProcess | None = None,
    python: str = sys.executable,
) -> Outcome:
    stop = stop or threading.Event()
    if stop.is_set():
        return Outcome(False, "interrupted", "", not_run=True)
    with tempfile.TemporaryDirectory(prefix="compatshim-") as scratch:
        folder = Path(scratch)
        command = [python, "-m", "compatshim.proof.child", json.dumps(dataclasses.asdict(job))]
        (folder / "effects").mkdir()
        environment = {**_environment(job.device, scratch), effects.FOLDER: str(folder / "effects"), **variables}
        with (folder / "output").open("wb") as log:
            forked = warm if warm is not None and warm.start(command[-1], folder, environment) else None
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
            child = forked or subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams)
            status = _wait(child, timeout, stop)
        output = (folder / "output").read_text(errors="replace")[-OUTPUT_KEPT:]
        errors = [path.read_text(errors="replace") for path in sorted(folder.glob("error-*"))]
        took_effect = tuple(effects.noted_in(folder / "effects"))
    if status is None:
        errors.append(f"no answer in {timeout:g} s")
    elif status not in (0, NOT_RUN) and (not errors or "terminate called" in output):
        errors.append(f"the process died with status {status}:\n{output[-2000:]}")
    return Outcome(status == 0, "\n".join(errors), output, not_run=status == NOT_RUN, took_effect=took_effect)


def warm_process() -> WarmProcess:
    return WarmProcess(_environment("cpu", tempfile.gettempdir()))


def _wait(child: subprocess.Popen[bytes] | WarmProcess, timeout: float, stop: threading.Event) -> int | None:
    deadline = time.monotonic() + timeout
    try:
        while child.poll() is None and time.monotonic() < deadline and not stop.wait(0.05):
            pass
        return child.returncode
    finally:
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def _environment(device: str, scratch: str) -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in DROPPED_NAMES and not name.startswith(DROPPED_PREFIXES)
    }
    if kept.get("PYTHONPATH"):
        kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, kept["PYTHONPATH"].split(os.pathsep)))
    if device == "cpu":
        kept["CUDA_VISIBLE_DEVICES"] = ""
    if sys.platform == "linux":
        kept["GLOO_SOCKET_IFNAME"] = "lo"
    kept["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), kept.get("PATH", os.defpath)])  # for ninja
    return {**kept, **QUIET_AND_OFFLINE, "HF_HOME": scratch, "TMPDIR": scratch, "TRITON_CACHE_DIR": scratch}
