"""Measures what compatshim costs, each figure as a ratio from runs side by side. It needs valgrind."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tools.stacks import ROOT, uv

ROUNDS, MEMORY_ROUNDS = 3, 9
IMPORTS = "from transformers import Trainer; import peft"
IMPORT_AND_EXIT = f"import compatshim, os; {IMPORTS}; os._exit(0)"
TRAINING = ("-m", "tools.benchmark_step")
MISSED = "MISSED"


class Figure(NamedTuple):
    label: str
    ratio: float
    target: float | None = None
    interval: tuple[float, float] | None = None

    @property
    def verdict(self) -> str:
        low, high = self.interval or (self.ratio, self.ratio)
        if self.target is None:
            return ""
        return "met" if high <= self.target else MISSED if low > self.target else "within the noise"

    def __str__(self) -> str:
        interval = " ({:.4f} to {:.4f})".format(*self.interval) if self.interval else ""
        target = f"  target {self.target}: {self.verdict}" if self.target else ""
        return f"{self.label:<60}{self.ratio:.4f}{interval}{target}"


def sampled(label: str, ones: Sequence[float], others: Sequence[float], target: float | None = None) -> Figure:
    """The median ratio, with the sign test's 95% interval."""
    ratios = sorted(one / other for one, other in zip(ones, others))
    chances = itertools.accumulate(math.comb(len(ratios), below) / 2 ** len(ratios) for below in range(len(ratios)))
    outside = sum(chance <= 0.025 for chance in chances) - 1
    return Figure(label, statistics.median(ratios), target, (ratios[outside], ratios[-1 - outside]))


def instructions(python: Path, *arguments: str, **variables: str) -> list[int]:
    """The count of each process, in the order in which they end."""
    valgrind = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"]
    environment = {"PYTHONHASHSEED": "0", "PATH": str(Path(shutil.which("valgrind") or "").parent), **variables}
    command = [*valgrind, str(python), *arguments]
    folder = ROOT if arguments[0] == "-m" else python.parent
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, check=True)
    return [int(count.replace(",", "")) for count in re.findall(r"I +refs: +([\d,]+)", done.stderr)]


def with_and_without(*arguments: str) -> list[list[int]]:
    def count(switch: str) -> list[int]:
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # idle ones spin
        return instructions(Path(sys.executable), *arguments, COMPATSHIM=switch, **threads)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(count, ("on", "off")))


def import_ratio(first: str = "pass") -> float:
    patched, bare = with_and_without("-c", f"{first}; {IMPORT_AND_EXIT}")
    return patched[-1] / bare[-1]


def step_ratios() -> tuple[float, float]:
    """Without accumulation and with it. The last counts are from the start and end of both, and the run's end."""
    patched, bare = (counts[-5:] for counts in with_and_without(*TRAINING, "instructions"))
    plain, accumulating = ((patched[at + 1] - patched[at]) / (bare[at + 1] - bare[at]) for at in (0, 2))
    return plain, accumulating


def start_ratios() -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder, "bin", "python")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)  # no start-up files at all
        uv("build", "--out-dir", Path(folder, "dist"), ROOT)  # by way of the sdist, so no build/ is left behind
        uv("pip", "install", "--python", python, "--compile-bytecode", *Path(folder, "dist").glob("*.whl"))
        (bare,), (imported,) = instructions(python, "-c", "pass"), instructions(python, "-c", "import compatshim")
        subprocess.run([python, "-m", "compatshim", "enable"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        (enabled,) = instructions(python, "-c", "pass")
    return imported / bare, enabled / bare


def measure(*arguments: str, patched: bool) -> tuple[float, int, str]:
    """A Python run's processor seconds, peak memory and last line of output."""
    environment = {**os.environ, "COMPATSHIM": "on" if patched else "off", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen([sys.executable, *arguments], env=environment, stdout=output, stderr=output, cwd=ROOT)
        _, status, usage = os.wait4(child.pid, 0)
        output.seek(0)
        text = output.read()
    if status:
        sys.exit(text)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss, text.strip().rpartition("\n")[2]


def figures() -> Iterator[Figure]:
    imported, enabled = start_ratios()
    yield Figure("`import compatshim`, against a bare start", imported, 1.05)
    yield Figure("A start after `compatshim enable`", enabled)

    imports = min(measure("-c", IMPORT_AND_EXIT, patched=False)[0] for _ in range(ROUNDS))
    report = min(measure("-m", "compatshim", "report", patched=True)[0] for _ in range(ROUNDS))
    yield Figure(f"`{IMPORTS}`", import_ratio(), 1.02)
    yield Figure("The same with the garbage collector off", import_ratio("import gc; gc.disable()"))
    yield Figure("`compatshim report`, against those imports", report / imports, 0.1)

    plain, accumulating = step_ratios()
    yield Figure("A Trainer step, in instructions", plain, 1.005)
    yield Figure("The same with an accumulation of 2", accumulating)
    steps = json.loads(measure(*TRAINING, "time", patched=True)[2])
    milliseconds = 1000 * statistics.median(steps["bare"])
    yield sampled(f"A Trainer step of {milliseconds:.0f} ms, in time", steps["patched"], steps["bare"], 1.005)
    yield sampled("The control, where neither is patched", steps["control"], steps["bare"])

    peaks = [measure(*TRAINING, "memory", patched=patched)[1] for patched in (True, False) * MEMORY_ROUNDS]
    yield sampled("Peak memory of a training run", peaks[::2], peaks[1::2], 1.01)


def main() -> int:
    if shutil.which("valgrind") is None:
        sys.exit("the benchmark needs valgrind")
    verdicts = []
    for figure in figures():
        print(figure, flush=True)
        verdicts.append(figure.verdict)
    return int(MISSED in verdicts)


if __name__ == "__main__":
    sys.exit(main())
