import json
import sys

from conftest import one_line, run

from tools import sweep, sweep_table

# Two faults that no release has, and so no patch knows.
PLANTED = """
import accelerate, torch

backward = accelerate.Accelerator.backward
accelerate.Accelerator.backward = lambda self, loss, **options: backward(self, 1.5 * loss, **options)
torch.optim.AdamW.load_state_dict = lambda self, state: None
"""


def check(*arguments, cwd, **variables):
    return run(sys.executable, "-m", "compatshim", "check", *arguments, cwd=cwd, check=False, **variables)


def test_it_measures_the_factor_of_a_real_fault_and_its_cure(tmp_path):
    done = check("classification, DDP", "experts", "--json", cwd=tmp_path)
    update, resume = json.loads(done.stdout)["results"]
    assert round(update["without"]["ratio"], 3) == 6  # three micro-batches on each of two ranks
    assert round(update["with"]["ratio"], 3) == 1 and resume["with"]["error"] == 0
    assert not resume["without"]["right"] and done.returncode == 0


def test_it_catches_faults_that_no_patch_knows(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nif 'run_groups' in str(sys.orig_argv):\n exec({PLANTED!r})"
    )
    done = check("causal loss, 1 process", "Trainer, 1 process", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    update, resume = done.stdout.splitlines()[1:3]
    assert update.count("WRONG 1.50x") == 2 and resume.count("WRONG") == 2
    assert "0 are right without compatshim and 0 with it" in done.stdout and done.returncode == 1


def test_libraries_that_do_not_import_are_a_crash_and_not_a_pass(empty):
    for library in ("torch", "transformers", "accelerate"):
        empty.write(f"{library}/__init__.py", '__version__ = "9.0"\nraise ImportError("a broken install")')
    done = empty.cli("check", "causal loss", check=False)
    assert done.stdout.count("CRASH") == 2 and "a broken install" in done.stdout and done.returncode == 1
    assert "3 not run: deepspeed is not installed" in done.stdout


def test_without_the_libraries_or_with_an_unknown_word_it_says_why(empty):
    done = empty.cli("check", check=False)
    assert "nothing can be checked: torch is not installed" in done.stderr and done.returncode == 1
    done = empty.cli("check", "gradiants", check=False)
    assert "'gradiants'" in one_line(done.stderr) and done.returncode == 2


def test_the_sweep_page_is_up_to_date():
    assert sweep_table.PAGE.read_text() == sweep_table.render(sweep_table.read()), "run `python -m tools.sweep_table`"


def test_the_sweep_page_joins_only_neighbours_that_measured_the_same():
    right = {"stack": "2025", "scenarios": 2, "without": {}, "with": {}}
    wrong = {**right, "without": {"update: a": 3.0, "resume: b": None}}
    page = sweep_table.render({"deepspeed": {"0.1": right, "0.2": right, "0.3": wrong, "0.4": right}})
    assert "| deepspeed | 4 | 3 | 4 |" in page and "| 0.1, 0.2 | 2025 | 2 | right | right |" in page
    assert "| 0.3 | 2025 | 2 | **wrong**<br>update: a: 3.00<br>resume: b: crash | right |" in page


def test_bisection_finds_both_edges_of_a_fault_and_skips_the_calm():
    asked = set()
    sweep.bisected(list(range(14)), lambda release: asked.add(release) or 5 <= release <= 7)
    assert asked == {0, 3, 4, 5, 6, 7, 8, 9, 12, 13}
