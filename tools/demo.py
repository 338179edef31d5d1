"""Shows real faults of the installed libraries without compatshim, and the same runs with it."""

from __future__ import annotations

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import compatshim
from compatshim import catalog
from compatshim.proof.launch import launch
from compatshim.proof.verdicts import STAND_IN, job_for
from tools.stacks import ROOT

TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
SCRIPTS = {
    "examples/lora_from_2023.py": [],
    "examples/save_compiled_adapter.py": [],
    "examples/evaluate_then_train.py": TWO_RANKS,
}
REPRODUCERS = (
    "accelerate.fsdp_tied_weights",
    "peft.stochastic_merge",
    "transformers.fsdp_reentry",
    "accelerate.deepspeed_config",
    "torch.rng_fewer_gpus",
)


def run_script(script: str, patched: bool, /) -> tuple[bool, str]:
    prefix = [sys.executable, "-m", "compatshim", "run", "--"] if patched else []
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
    }
    command = [*prefix, sys.executable, *SCRIPTS[script], script]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    results = [line.removeprefix("Result: ") for line in done.stdout.splitlines() if line.startswith("Result: ")]
    return done.returncode == 0, results[0] if results else (done.stderr.strip().splitlines() or [""])[-1]


def run_reproducer(patch_id: str, patched: bool, /) -> tuple[bool, str]:
    patch = catalog.declarations()[patch_id]
    settings = {"COMPATSHIM_ENABLE": patch_id} if patched else {"COMPATSHIM": "off"}
    outcome = launch(job_for(patch_id, patch, "cpu"), settings, timeout=300)
    note = f" ({STAND_IN})" if patch.harness == "cuda_driver" else ""
    return outcome.passed, f"every check holds{note}" if outcome.passed else outcome.headline


def main() -> int:
    print(", ".join(f"{name} {version}" for name, version in compatshim.status()["libraries"].items()))
    cases = [(script, script, run_script) for script in SCRIPTS]
    cases += [(name, f"{name}: {catalog.declarations()[name].summary}", run_reproducer) for name in REPRODUCERS]
    shown = 0
    with ThreadPoolExecutor(2) as pool:
        runs = [(title, pool.submit(run, name, False), pool.submit(run, name, True)) for name, title, run in cases]
        for title, bare, patched in runs:
            print(f"\n{title}")
            for label, (passed, text) in (("without compatshim", bare.result()), ("with compatshim", patched.result())):
                print(f"  {label:<19} {'ok   ' if passed else 'WRONG'} {textwrap.shorten(text, 90)}", flush=True)
            shown += patched.result()[0] and not bare.result()[0]
    print(f"\n{shown} of {len(cases)} went wrong without compatshim and right with it.")
    return int(shown < len(cases))


if __name__ == "__main__":
    sys.exit(main())
