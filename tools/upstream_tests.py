"""Runs offline CPU tests from accelerate's and peft's own source distributions, without and with compatshim.

It fails on a test that passes without compatshim and not with it, unless that is listed here as asserting a fault
that a patch undoes. Nothing of theirs is kept outside .stacks/.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from tools import stacks

STACK = "2026"
HELPERS = ("parameterized==0.9.0",)
SUITES = {
    "accelerate": """
        accelerator compile data_loader dataclasses hooks kwargs_handlers logging memory_utils modeling_utils offload
        optimizer state_checkpointing utils
    """,
    "peft": "config initialization low_level_api lora_variants mapping mixed other torch_compile tuners_utils",
}

# They assert that an adapter's option which peft doesn't know is dropped, even if it is switched on.
ASSERT_A_FAULT = {
    "test_from_pretrained_forward_compatible": "peft.newer_options",
    "test_from_pretrained_forward_compatible_load_from_peft_config": "peft.newer_options",
}


def sources(library: str) -> Path:
    pin = next(pin for pin in stacks.pins_of(STACK) if pin.startswith(f"{library}=="))
    folder = stacks.HOME / "sources" / pin
    if not list(folder.glob("*/tests")):
        download = ("download", "-qq", "--no-deps", "--no-binary", library, "--dest", str(folder), pin)
        subprocess.run([stacks.tool("pip"), *download], check=True)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
    return next(folder.glob("*/tests")).parent


def passing(library: str, patched: bool, *narrowing: str, **variables: str) -> set[str]:
    root, python = sources(library), str(stacks.stack(STACK))
    report = root / f"{'with' if patched else 'without'}.xml"
    files = [str(path) for name in SUITES[library].split() if (path := root / "tests" / f"test_{name}.py").exists()]
    options = ["-q", "-c", os.devnull, "--rootdir", str(root), "--continue-on-collection-errors", "--tb=short"]
    command = [python, "-m", "pytest", *options, f"--junitxml={report}", *narrowing, *files]
    offline = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", **variables}
    prefix = [python, "-m", "compatshim", "run", "--"] if patched else []
    subprocess.run([*prefix, *command], cwd=root, env={**stacks.environment(HELPERS), **offline}, capture_output=True)
    cases = ElementTree.parse(report).iter("testcase")
    passed = (case for case in cases if not {child.tag for child in case} & {"error", "failure", "skipped"})
    return {f"{case.get('classname')}::{case.get('name')}" for case in passed}


def excused(library: str, lost: set[str]) -> set[str]:
    """Those that are listed, and that pass again once their patch alone is off."""
    found = set()
    for name, patch_id in ASSERT_A_FAULT.items():
        if listed := {test for test in lost if test.partition("::")[2].partition("[")[0] == name}:
            listed &= passing(library, True, "-k", name, COMPATSHIM_DISABLE=patch_id)
            print(f"  {len(listed)} cases of {name} assert the fault that {patch_id} undoes")
            found |= listed
    return found


def main() -> int:
    harmed = []
    for library in SUITES:
        sources(library)
        with ThreadPoolExecutor(2) as pool:
            bare, patched = pool.map(passing, [library] * 2, (False, True))
        print(f"{library}: {len(bare)} tests pass without compatshim, and {len(bare & patched)} of them with it")
        lost = bare - patched - excused(library, bare - patched)
        harmed += [f"{library}: {test}" for test in sorted(lost)] if bare else [f"{library}: no test ran"]
    print(*harmed, sep="\n")
    return int(bool(harmed))


if __name__ == "__main__":
    sys.exit(main())
