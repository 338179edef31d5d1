"""Measures what compatshim costs, each figure as a ratio from runs side by side. It needs valgrind."""

from __future__ import annotations

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.stacks import ROOT, uv

ROUNDS = 3
IMPORTS = "from transformers import Trainer; import peft"
IMPORT_AND_EXIT = f"import compatshim, os; {IMPORTS}; os._exit(0)"


def instructions(python: Path, code: str, **variables: str) -> int:
    valgrind = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"]
    environment = {"PYTHONHASHSEED": "0", "PATH": str(Path(shutil.which("valgrind") or "").parent), **variables}
    command = [*valgrind, str(python), "-c", code]
    done = subprocess.run(command, env=environment, cwd=python.parent, capture_output=True, text=True, check=True)
    return int(re.findall(r"I +refs: +([\d,]+)", done.stderr)[-1].replace(",", ""))


def import_ratio() -> float:
    def count(switch: str) -> int:
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # idle ones spin
        return instructions(Path(sys.executable), IMPORT_AND_EXIT, COMPATSHIM=switch, **threads)

    with ThreadPoolExecutor(2) as pool:
        patched, bare = pool.map(count, ("on", "off"))
    return patched / bare


def start_ratios() -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder, "bin", "python")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)  # no start-up files at all
        uv("build", "--out-dir", Path(folder, "dist"), ROOT)  # by way of the sdist, so no build/ is left behind
        uv("pip", "install", "--python", python, "--compile-bytecode", *Path(folder, "dist").glob("*.whl"))
        bare, imported = instructions(python, "pass"), instructions(python, "import compatshim")
        subprocess.run([python, "-m", "compatshim", "enable"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        enabled = instructions(python, "pass")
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


def main() -> int:
    if shutil.which("valgrind") is None:
        sys.exit("the benchmark needs valgrind")
    imported, enabled = start_ratios()
    imports = min(measure("-c", IMPORT_AND_EXIT, patched=False)[0] for _ in range(ROUNDS))
    report = min(measure("-m", "compatshim", "report", patched=True)[0] for _ in range(ROUNDS))
    training = ("-m", "tools.benchmark_step")
    peaks = [[measure(*training, "memory", patched=patched)[1] for patched in (True, False)] for _ in range(ROUNDS)]
    steps = json.loads(measure(*training, "time", patched=True)[2])
    figures = [
        ("`import compatshim`, against a bare start", imported, 1.05),
        ("A start after `compatshim enable`", enabled, None),
        (f"`{IMPORTS}`", import_ratio(), 1.02),
        (f"A Trainer step of {steps['milliseconds']:.0f} ms on a tiny model", steps["plain"], 1.005),
        ("The same with an accumulation of 2", steps["accumulating"], None),
        ("The control, where neither is patched", steps["control"], None),
        ("Peak memory of a training run", statistics.median(patched / bare for patched, bare in peaks), 1.01),
        ("`compatshim report`, against those imports", report / imports, 0.1),
    ]
    for label, ratio, target in figures:
        print(
            f"{label:<50}{ratio:.4f}" + ("" if target is None else f"  target {target}{' MISSED' * (ratio > target)}")
        )
    return int(any(target and ratio > target for _, ratio, target in figures))


if __name__ == "__main__":
    sys.exit(main())
