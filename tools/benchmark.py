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
from pathlib import Path

from tools.stacks import ROOT, uv

ROUNDS = 7
IMPORTS = "from transformers import Trainer; import peft"


def instructions(python: Path, code: str) -> int:
    command = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null", str(python), "-c", code]
    environment = {"PYTHONHASHSEED": "0", "PATH": str(Path(shutil.which("valgrind") or "").parent)}
    report = subprocess.run(
        command, env=environment, cwd=python.parent, capture_output=True, text=True, check=True
    ).stderr
    return int(re.findall(r"Collected : (\d+)", report)[0])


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
    code, training = f"import compatshim, os; {IMPORTS}; os._exit(0)", ("-m", "tools.benchmark_step")
    pairs = [[measure("-c", code, patched=patched)[0] for patched in (False, True)] for _ in range(ROUNDS)]
    bare, patched = map(min, zip(*pairs))
    report = min(measure("-m", "compatshim", "report", patched=True)[0] for _ in range(ROUNDS))
    memory = measure(*training, "memory", patched=True)[1] / measure(*training, "memory", patched=False)[1]
    step = statistics.median(json.loads(measure(*training, "time", patched=True)[2]))
    figures = [
        ("`import compatshim`, against a bare start", imported, 1.05),
        ("A start after `compatshim enable`", enabled, None),
        (f"`{IMPORTS}`", patched / bare, 1.02),
        ("A Trainer step on a tiny model", step, 1.005),
        ("Peak memory of a training run", memory, 1.01),
        ("`compatshim report`, against those imports", report / bare, 0.1),
    ]
    for label, ratio, target in figures:
        print(
            f"{label:<50}{ratio:.3f}" + ("" if target is None else f"  target {target}{' MISSED' * (ratio > target)}")
        )
    return int(any(target and ratio > target for _, ratio, target in figures))


if __name__ == "__main__":
    sys.exit(main())
