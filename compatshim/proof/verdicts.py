"""Runs a patch's reproducer with the patch off and on, and names the verdict."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

from compatshim import catalog, versions
from compatshim.patch import Patch
from compatshim.proof.launch import Job, Outcome, launch

BAD = ("broken", "harmful", "inconclusive")
STAND_IN = "a stand-in for the CUDA driver was used"


@dataclass(frozen=True)
class Result:
    id: str
    verdict: str
    note: str = ""
    stand_in: bool = False
    seconds: float = 0.0
    output: str = ""  # of the run behind a bad verdict


def prove_all(ids: list[str], device: str, jobs: int, timeout: float) -> Iterator[Result]:
    """Yield the results as they come."""
    stop = threading.Event()
    with ThreadPoolExecutor(jobs) as pool:
        try:
            for future in as_completed([pool.submit(prove, patch_id, device, timeout, stop) for patch_id in ids]):
                yield future.result()
        finally:
            stop.set()


def prove(patch_id: str, device: str, timeout: float = 300, stop: threading.Event | None = None) -> Result:
    started = time.monotonic()
    patch = catalog.declaration(catalog.files()[patch_id])
    absent = versions.refusal([*versions.libraries_in(patch.when), *patch.needs])
    if absent:
        return Result(patch_id, "not run", f"the reproducer can't run here: {absent.reason}")
    job = job_for(patch_id, patch, device)
    off = launch(job, {"COMPATSHIM_DISABLE": patch_id}, timeout, stop)
    if off.not_run:
        return Result(patch_id, "not run", off.error)
    on = launch(job, {"COMPATSHIM_ENABLE": patch_id}, timeout, stop)
    verdict, note, output = judge(patch, off, on)
    stand_in = patch.harness == "cuda_driver" and device == "cpu"
    note = "; ".join(filter(None, [note, STAND_IN if stand_in else ""]))
    return Result(patch_id, verdict, note, stand_in, round(time.monotonic() - started, 1), output)


def job_for(patch_id: str, patch: Patch, device: str) -> Job:
    slow_imports = {
        "torch": "torch",
        "transformers": "transformers.trainer",
        "accelerate": "accelerate",
        "peft": "peft",
    }
    used = ["torch", *versions.libraries_in([*patch.when, *patch.needs])]
    preload = tuple(module for library, module in slow_imports.items() if library in used)
    return Job(f"{catalog.PACKAGE}.{patch_id}:reproduce", device, patch.ranks, patch.harness, preload)


def judge(patch: Patch, off: Outcome, on: Outcome) -> tuple[str, str, str]:
    """The verdict, a note, and the output that explains a bad verdict."""
    if not off.passed and not any(symptom in off.error for symptom in patch.symptoms):
        return "inconclusive", f"without the patch it fails in another way: {off.headline}", off.output
    if on.passed:
        return ("not needed" if off.passed else "proven"), "", ""
    return ("harmful" if off.passed else "broken"), f"with the patch it fails: {on.headline}", on.output
