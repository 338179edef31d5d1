"""The process that `launch` starts. It runs one function on every rank, and leaves each error in a file."""

from __future__ import annotations

import datetime
import gc
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from compatshim.proof.launch import NOT_RUN, Job

COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=90)
GRACE_SECONDS = 2  # for the other ranks to report their own error, once one has failed


def main(job: Job) -> int:
    if job.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            Path("error-device").write_text("torch sees no CUDA device")
            return NOT_RUN
    elif job.harness:
        importlib.import_module(f"compatshim.proof.harness.{job.harness}").install()
    if not job.ranks:
        return _call(job)
    if job.device == "cpu":
        for module in job.preload:
            importlib.import_module(module)
        gc.freeze()  # accelerate collects garbage several times in each train(), and would scan the imports too
    return _run_ranks(job)


def _run_ranks(job: Job) -> int:
    """Forking saves each rank the imports, which take most of the time; CUDA does not survive it."""
    process = (
        multiprocessing.get_context("fork").Process
        if job.device == "cpu"
        else multiprocessing.get_context("spawn").Process
    )
    ranks = [process(target=_rank_main, args=(job, rank)) for rank in range(job.ranks)]
    for rank in ranks:
        rank.start()
    while (running := [rank.sentinel for rank in ranks if rank.is_alive()]) and not any(
        rank.exitcode for rank in ranks
    ):
        multiprocessing.connection.wait(running)
    for rank in ranks:
        rank.join(GRACE_SECONDS)
        if rank.exitcode is not None and rank.exitcode < 0:
            Path(f"error-0-{rank.pid}").write_text(f"a rank was ended by {signal.Signals(-rank.exitcode).name}")
        rank.kill()
    return int(any(rank.exitcode != 0 for rank in ranks))


def _rank_main(job: Job, rank: int) -> NoReturn:
    _exit_with(lambda: _call_in_group(job, rank))


def _call_in_group(job: Job, rank: int) -> int:
    import torch

    sharing_a_gpu = job.device == "cuda" and torch.cuda.device_count() < job.ranks  # NCCL refuses that; gloo doesn't
    local_rank, size = str(0 if sharing_a_gpu else rank), str(job.ranks)
    os.environ.update(RANK=str(rank), LOCAL_RANK=local_rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, LOCAL_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")  # read by the libraries, never connected to
    if job.device == "cuda":
        torch.cuda.set_device(int(local_rank))
    elif not hasattr(torch.cpu, "set_device"):  # torch 2.1 lacks it, and accelerate calls it
        torch.cpu.set_device = lambda device: None
    torch.distributed.init_process_group(
        "gloo" if job.device == "cpu" or sharing_a_gpu else "nccl",
        init_method=Path("group").resolve().as_uri(),
        rank=rank,
        world_size=job.ranks,
        timeout=COLLECTIVE_TIMEOUT,
    )
    _call(job)
    Path(f"done-{rank}").touch()
    while len(list(Path().glob("done-*"))) < job.ranks:  # leaving early would cut the others' connections
        time.sleep(0.05)
    return 0


def _call(job: Job) -> int:
    module, function = job.target.split(":")
    folder = Path("work").resolve()
    folder.mkdir(exist_ok=True)
    getattr(importlib.import_module(module), function)(job.device, folder)
    return 0


def _exit_with(work: Callable[[], int]) -> NoReturn:
    try:
        status = work()
    except BaseException as error:
        status = 1
        Path(f"error-{time.time_ns()}-{os.getpid()}").write_text(_messages(error), errors="replace")
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # skips the libraries' exit handlers, which are slow and may wait for a dead rank


def _messages(error: BaseException | None) -> str:
    lines: list[str] = []
    while error is not None and len(lines) < 10:
        lines.append(f"{type(error).__name__}: {error}")
        error = error.__cause__ or error.__context__
    return "\n".join(lines)


def run(job: str) -> NoReturn:
    _exit_with(lambda: main(Job(**json.loads(job))))


if __name__ == "__main__":
    run(sys.argv[1])
