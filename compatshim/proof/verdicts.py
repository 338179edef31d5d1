"""Runs a patch's reproducer with the patch off and on, and names the verdict."""

from __future__ import annotations

import io
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

from compatshim import catalog, logs, signatures, versions
from compatshim.patch import Patch
from compatshim.proof.launch import Job, Outcome, launch, warm_process
from compatshim.proof.warm import WarmProcess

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
    took_effect: bool = False  # whether `run --summary` would list the patch for its reproducer
    unexplained: str = ""  # the error without the patch, if the patch lists errors and `explain` doesn't know this one


def prove_all(ids: list[str], device: str, jobs: int, timeout: float) -> Iterator[Result]:
    """Yield the results as they come."""
    stop = threading.Event()
    warm: dict[int, WarmProcess] = {}

    def prove_in_a_thread(patch_id: str) -> Result:
        """A fork can't show a fault in torch's own import, so a doubtful verdict is checked in fresh processes."""
        patch = catalog.declaration(catalog.files()[patch_id])
        if device == "cpu" and can_start_warm(patch):
            if threading.get_ident() not in warm:
                warm[threading.get_ident()] = warm_process()
            result = prove(patch_id, device, timeout, stop, warm[threading.get_ident()])
            blameless = result.verdict == "not needed" and "torch" not in versions.libraries_in(patch.when)
            if blameless or result.verdict in ("proven", "not run"):
                return result
        return prove(patch_id, device, timeout, stop)

    try:
        with ThreadPoolExecutor(jobs) as pool:
            try:
                for future in as_completed([pool.submit(prove_in_a_thread, patch_id) for patch_id in ids]):
                    yield future.result()
            finally:
                stop.set()
    finally:
        for process in warm.values():
            process.close()


def can_start_warm(patch: Patch) -> bool:
    touches_torch = any(module.partition(".")[0] == "torch" for module in (patch.module, *patch.also))
    return not touches_torch and versions.holds("torch")


def prove(
    patch_id: str,
    device: str,
    timeout: float = 300,
    stop: threading.Event | None = None,
    warm: WarmProcess | None = None,
) -> Result:
    started = time.monotonic()
    patch = catalog.declaration(catalog.files()[patch_id])
    absent = versions.refusal([*versions.libraries_in(patch.when), *patch.needs])
    if absent:
        return Result(patch_id, "not run", f"the reproducer can't run here: {absent.reason}")
    job = job_for(patch_id, patch, device)
    off = launch(job, {"COMPATSHIM_DISABLE": patch_id}, timeout, stop, warm)
    if off.not_run:
        return Result(patch_id, "not run", off.error)
    out_of_range = versions.refusal(patch.when)  # the patch can't be turned on, so a second run would be the same
    on = off if out_of_range else launch(job, {"COMPATSHIM_ENABLE": patch_id}, timeout, stop, warm)
    verdict, note, output = judge(patch, off, on)
    if out_of_range and verdict == "broken":
        note = f"the fault is there, but the patch is out of range ({out_of_range.reason}): {off.headline}"
    stand_in = patch.harness == "cuda_driver" and device == "cpu"
    note = "; ".join(filter(None, [note, STAND_IN if stand_in else ""]))
    explained = patch_id in signatures.answers(logs.errors(io.BytesIO(off.output.encode())))
    unexplained = (
        off.headline if patch.errors and not (explained or off.passed or "AssertionError" in off.headline) else ""
    )
    seconds = round(time.monotonic() - started, 1)
    return Result(patch_id, verdict, note, stand_in, seconds, output, patch_id in on.took_effect, unexplained)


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
