"""Every rank gets the same patches and settings, under the real launchers. All of it stays on this machine."""

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import run

BIN = Path(sys.executable).parent
RUN = (sys.executable, "-m", "compatshim", "run", "--summary", "--written-for", "requirements.txt", "--")
SETTINGS = {"COMPATSHIM_ENABLE": "peft.stochastic_merge", "COMPATSHIM_DISABLE": "trl.*, torch.rng_fewer_gpus"}

# It never imports compatshim, nor torch, which would take most of the time.
RANK_SCRIPT = """
import json, os, sys

if os.environ["RANK"] == "1":
    from huggingface_hub import HfFolder
status = sys.modules["compatshim"].status()
states = {patch["id"]: patch["state"] for patch in status["patches"] if not patch["id"].startswith("huggingface_hub")}
with open(f"rank-{os.environ['RANK']}.json", "w") as file:
    json.dump({"written_for": status["written_for"], "states": states}, file)
"""

# Like ssh, it gives each host's command an environment of its own. Unlike ssh, it runs them here.
PDSH = """#!/bin/sh
while [ "${1#export}" = "$1" ]; do shift; done
for node in 0 1; do
    env -i PATH="$PATH" HOME="$PWD" /bin/sh -c "$(printf %s "$*" | sed "s/%n/$node/")" || exit
done
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "train.py").write_text(RANK_SCRIPT)
    (tmp_path / "requirements.txt").write_text("transformers==4.33.0\n")
    return tmp_path


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(job, *command):
    path = os.pathsep.join([str(job), str(BIN), os.environ["PATH"]])
    return run(*RUN, *command, "train.py", cwd=job, PATH=path, HOME=str(job), HF_HOME=str(job), **SETTINGS)


def assert_ranks_agree(job, log):
    first, second = (json.loads((job / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second and first["written_for"] == {"transformers": "4.33.0"}
    asked = {"peft.stochastic_merge": "ready", "trl.removed_names": "disabled", "torch.rng_fewer_gpus": "disabled"}
    assert asked.items() <= first["states"].items()
    assert log.count("\n  huggingface_hub.removed_names\n") == 1, log


def test_torchrun_on_two_nodes(job, port):
    def node(rank):
        return launch(
            job, "torchrun", "--nnodes=2", f"--node_rank={rank}", "--master_addr=127.0.0.1", f"--master_port={port}"
        )

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(node, (0, 1))
    assert first.stderr.endswith("no patch took effect in this job.\n")
    assert_ranks_agree(job, second.stderr)


def test_accelerate_launch_which_starts_one_torchrun_node(job, port):
    options = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    assert_ranks_agree(job, launch(job, "accelerate", "launch", *options).stderr)


def test_deepspeed_on_two_nodes(job, port):
    (job / "pdsh").write_text(PDSH)
    (job / "pdsh").chmod(0o755)
    (job / "hostfile").write_text("localhost slots=1\n127.0.0.1 slots=1\n")
    options = ["--hostfile=hostfile", "--no_ssh_check", "--master_addr=127.0.0.1", f"--master_port={port}"]
    assert_ranks_agree(job, launch(job, "deepspeed", *options).stderr)


def test_a_switched_off_run_exports_nothing_that_would_activate_another_machine(toy):
    assert toy.cli("run", "--", "sh", "-c", 'printf %s "$PYTHONPATH"', COMPATSHIM="off").stdout == ""


NOTEBOOK = """
import contextlib, io, linecache

def cell(source, names={"__name__": "__main__"}):
    '''As a kernel does: the source is only in linecache, and stderr is another object by now.'''
    name = f"<cell-{len(linecache.cache)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        exec(compile(source, name, "exec"), names)
    return shown.getvalue()

cell("from transformers import TrainingArguments")
cell("import compatshim")
cell("assert not hasattr(TrainingArguments, 'evaluation_strategy')")
print(cell("args = TrainingArguments('out', evaluation_strategy='epoch', optim='adamw_hf', use_cpu=True)"))
cell("assert args.eval_strategy == 'epoch'")
cell("print([(p['id'], p['state']) for p in compatshim.status()['patches'] if p['took_effect']])")
"""


def test_activation_in_a_later_cell_of_a_notebook(tmp_path):
    shown = run(sys.executable, "-c", NOTEBOOK, cwd=tmp_path).stdout
    assert "compatshim: transformers.removed_arguments: optim='adamw_hf'" in shown
    assert "('transformers.removed_arguments', 'late')" in shown
