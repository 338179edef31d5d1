"""Counts the instructions of a Python start with and without compatshim, side by side. It needs valgrind."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.stacks import ROOT, uv

TARGET = 1.05


def instructions(python: Path, code: str) -> int:
    command = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null", str(python), "-c", code]
    environment = {"PYTHONHASHSEED": "0", "PATH": str(Path(shutil.which("valgrind") or "").parent)}
    report = subprocess.run(
        command, env=environment, cwd=python.parent, capture_output=True, text=True, check=True
    ).stderr
    return int(re.findall(r"Collected : (\d+)", report)[0])


def main() -> int:
    if shutil.which("valgrind") is None:
        sys.exit("the benchmark needs valgrind")
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder, "bin", "python")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)  # no start-up files at all
        uv("build", "--out-dir", Path(folder, "dist"), ROOT)  # by way of the sdist, so no build/ is left behind
        uv("pip", "install", "--python", python, "--compile-bytecode", *Path(folder, "dist").glob("*.whl"))
        bare, imported = instructions(python, "pass"), instructions(python, "import compatshim")
        subprocess.run([python, "-m", "compatshim", "enable"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        enabled = instructions(python, "pass")
    for label, count in (("bare start", bare), ("import compatshim", imported), ("after `compatshim enable`", enabled)):
        print(f"{label:<27}{count:>12,} instructions  {count / bare:.3f}")
    return int(imported / bare > TARGET)


if __name__ == "__main__":
    sys.exit(main())
