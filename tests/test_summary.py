"""Which patches took effect: `status()`, `run --summary`, and the check on the marks."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from conftest import clean_environment, run

from tools import matrix

GREET = "import peft; peft.greet('a')"
NONE = "compatshim: no patch took effect in this job.\n"
SHOUT = "compatshim: 1 patch took effect in this job:\n  peft.shout\n    Shout.\n    To stop needing it: Speak up.\n"
MARKED = "print(*(patch['id'] for patch in compatshim.status()['patches'] if patch['took_effect']))"


def summarized(toy, code):
    return [toy.executable, "-m", "compatshim", "run", "--summary", "--", toy.executable, "-c", code]


def summary_of(toy, code, **variables):
    return run(*summarized(toy, code), cwd=toy.folder, check=False, **variables)


def test_a_patch_that_is_only_applied_has_not_taken_effect(toy):
    assert toy.python(f"import compatshim, peft; {MARKED}; {GREET}; {MARKED}").stdout == "\npeft.shout\n"
    assert summary_of(toy, "import peft").stderr == NONE


def test_the_summary_lists_a_patch_once_for_all_children_and_leaves_nothing(toy):
    (scratch := toy.folder / "scratch").mkdir()
    code = f"import subprocess, sys\nfor _ in 'ab': subprocess.run([sys.executable, '-c', {GREET!r}])\nprint('out')"
    done = summary_of(toy, code, TMPDIR=str(scratch))
    assert (done.returncode, done.stdout, done.stderr, os.listdir(scratch)) == (0, "out\n", SHOUT, [])


@pytest.mark.parametrize(("advice", "marked"), [(False, "peft.shout\n"), (True, "\n")])
def test_what_a_patch_says_marks_it_on_a_silent_rank_too_unless_it_is_advice(toy, advice, marked):
    toy.patch(apply=f'edit.wrap("greet", lambda original, name: say("so", advice={advice}))')
    done = toy.python(f"import compatshim; {GREET}; {MARKED}", RANK="1")
    assert (done.stdout, done.stderr) == (marked, "")


@pytest.mark.parametrize(
    ("apply", "unused", "used"),
    [
        (
            'from compatshim.editor import MISSING\nedit.fall_back(lambda _, name: 1 if name == "old" else MISSING)',
            "hasattr(peft.core, 'other')",
            "peft.core.old",
        ),
        ('edit.alias_module("peft.old", "peft.core")', "import json", "import peft.old"),
        (
            "from compatshim.patch import OldDefault\n"
            'edit.module.old = OldDefault("quiet", "peft<1")\nedit.old_default(edit.module.old)',
            "peft.core.old.wanted",
            "peft.core.old.announce()",
        ),
    ],
)
def test_the_editor_marks_a_name_a_module_or_a_default_when_it_is_used(toy, apply, unused, used):
    toy.patch(apply=apply)
    code = f"import compatshim, peft; {unused}; {MARKED}; {used}; {MARKED}"
    assert toy.python(code, COMPATSHIM_WRITTEN_FOR="peft==0.5").stdout == "\npeft.shout\n"


@pytest.mark.parametrize(
    ("end", "status"),
    [("1 / 0", 1), ("os._exit(7)", 7), ("os.abort()", -signal.SIGABRT), ("os.kill(os.getpid(), 9)", -signal.SIGKILL)],
)
def test_the_summary_follows_a_crash_and_the_status_is_the_commands(toy, end, status):
    done = summary_of(toy, f"import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {GREET}; {end}")
    assert done.returncode == status and done.stderr.endswith(SHOUT)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGUSR1, 5)])
def test_signals_reach_the_command(toy, number, status):
    handler = "import os, signal, time; signal.signal(signal.SIGUSR1, lambda *_: os._exit(5))"
    command, pipe = summarized(toy, f"{handler}; {GREET}; print(flush=True); time.sleep(60)"), subprocess.PIPE
    with subprocess.Popen(command, cwd=toy.folder, env=clean_environment(), stdout=pipe, stderr=pipe) as job:
        job.stdout.readline()
        job.send_signal(number)
        assert (job.communicate()[1].decode(), job.returncode) == (SHOUT, status)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says who sent a signal")
def test_a_terminals_ctrl_c_is_not_sent_again(toy):
    """The command leaves the terminal's group, so any SIGINT that it gets was forwarded, and comes before SIGTERM."""
    code = (
        "import os, signal; os.setpgid(0, 0); signal.pthread_sigmask(signal.SIG_BLOCK, [2, 15]);"
        "print('up', flush=True); os._exit(signal.sigwait([2, 15]))"
    )
    ours, theirs = pty.openpty()
    in_a_terminal = (
        "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [sys.executable, "-c", in_a_terminal, *summarized(toy, code)]
    streams = {"stdin": theirs, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, cwd=toy.folder, env=clean_environment(), **streams) as job:
        job.stdout.readline()
        os.write(ours, b"\x03")
        os.read(ours, 2)  # its echo
        job.terminate()
        assert job.wait() == signal.SIGTERM
    os.close(ours)
    os.close(theirs)


def test_an_inner_summary_is_passed_on_to_the_outer(toy):
    assert toy.cli("run", "--summary", "--", *summarized(toy, GREET)).stderr == 2 * SHOUT


def test_an_absent_command_gets_its_error_and_no_summary(toy):
    done = toy.cli("run", "--summary", "--", "torchrn", check=False)
    assert (done.returncode, done.stderr) == (127, "compatshim: command not found: torchrn\n")


def test_a_machine_that_lacks_the_folder_trains_on(toy):
    done = toy.python(f"import compatshim; {GREET}; {MARKED}", COMPATSHIM_EFFECTS=str(toy.folder / "absent"))
    assert (done.stdout, done.stderr) == ("peft.shout\n", "")


@pytest.mark.parametrize(("hook", "marked"), [("shout", True), ('lambda original, name: original(name) + "!"', False)])
def test_verify_and_the_matrix_notice_a_missing_mark(toy, hook, marked):
    toy.patch(apply=f'edit.wrap("greet", {hook})', reproduce='import peft; assert "!" in peft.greet("a"), "too quiet"')
    (row,) = json.loads(toy.cli("verify", "--json").stdout)["results"]
    assert (row["verdict"], row["took_effect"]) == ("proven", marked)
    problems = matrix.shortfalls({"toy": {row["id"]: matrix.recorded(row)}}, [row["id"]])
    assert len(problems) == (not marked)


SCRIPT = """
import datasets, peft, tokenizers, torch, transformers, trl
from compatshim.proof import models

rows = datasets.Dataset.from_dict({"input_ids": torch.randint(3, 20, (8, 6)).tolist()})
words = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel({"e": 0}, "e")),
    eos_token="e",
    pad_token="e",
)
for checkpoint in (None, "out/checkpoint-1"):
    config = trl.SFTConfig(
        "out", use_cpu=True, max_steps=2, save_steps=1, per_device_train_batch_size=2, gradient_accumulation_steps=2
    )
    adapter = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(
        models.llama(), config, train_dataset=rows, eval_dataset=rows, processing_class=words, peft_config=adapter
    )
    trainer.train(checkpoint)
    trainer.evaluate()
trainer.model.merge_and_unload().save_pretrained("merged")
transformers.AutoModelForCausalLM.from_pretrained("merged").generate(torch.tensor([[3, 4]]), max_new_tokens=2)
transformers.HfArgumentParser(trl.SFTConfig).parse_args_into_dataclasses(["--use_cpu"])
assert not hasattr(transformers, "AdamW") and not hasattr(trainer, "tokenizer")
"""


def test_a_healthy_modern_script_lists_none(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "compatshim", "run", "--summary", "--", sys.executable, "train.py"]
    assert run(*command, cwd=tmp_path, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1").stderr.endswith(NONE)
