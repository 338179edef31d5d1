import json
import os

import pytest
from conftest import one_line

SHOUTS = "import peft\nshouts = peft.greet('a').endswith('!')\n"


def verdicts(done):
    return {row["id"]: row["verdict"] for row in json.loads(done.stdout)["results"]}


@pytest.mark.parametrize(
    ("check", "verdict", "status"),
    [
        ("assert shouts, 'too quiet'", "proven", 0),
        ("pass", "not needed", 0),
        ("assert False, 'too quiet'", "broken", 1),
        ("assert not shouts", "harmful", 1),
        ("assert shouts, 'another cause'", "inconclusive", 1),
        ("assert shouts or 1 / 0, 'too quiet'", "inconclusive", 1),  # the traceback quotes the symptom
        ("assert shouts, 'too quiet'\nraise SystemExit(0)", "broken", 1),
        ("import os\nshouts or os.abort()", "inconclusive", 1),
    ],
)
def test_verdicts(toy, check, verdict, status):
    toy.patch(reproduce=SHOUTS + check)
    done = toy.cli("verify", "--json", check=False)
    assert (verdicts(done), done.returncode) == ({"peft.shout": verdict}, status)
    assert f"[1/1] peft.shout: {verdict}" in done.stderr


def test_the_callers_settings_do_not_reach_the_reproducer(toy):
    toy.patch(kind="opt-in", reproduce=SHOUTS + "assert shouts, 'too quiet'")
    assert verdicts(toy.cli("verify", "--json", COMPATSHIM="off", PYTHONOPTIMIZE="1")) == {"peft.shout": "proven"}


def test_the_other_patches_stay_on(toy):
    toy.patch("peft.other", apply='edit.wrap("Greeter.greet", shout)')
    toy.patch(reproduce=SHOUTS + "assert peft.Greeter().greet() == 'hello!'\nassert shouts, 'too quiet'")
    assert verdicts(toy.cli("verify", "peft.sh*", "--json")) == {"peft.shout": "proven"}


def test_a_hang_is_ended_with_its_children(toy):
    pid_file = toy.folder / "pid"
    hang = f"""
        import pathlib, subprocess
        child = subprocess.Popen(["sleep", "60"])
        pathlib.Path({str(pid_file)!r}).write_text(str(child.pid))
        child.wait()
    """
    toy.patch(reproduce=hang)
    done = toy.cli("verify", "--timeout", "3", check=False)
    assert done.returncode == 1 and "no answer in 3 s" in " ".join(done.stdout.split())
    assert os.popen(f"ps -o stat= -p {pid_file.read_text()}").read().strip()[:1] in ("", "Z")


def test_reproducers_run_in_parallel(toy):
    for name, other in (("first", "second"), ("second", "first")):
        meet = f"""
            import os, time
            open({str(toy.folder / name)!r}, "w").close()
            while not os.path.exists({str(toy.folder / other)!r}):
                time.sleep(0.01)
        """
        toy.patch(f"peft.{name}", reproduce=meet)
    done = toy.cli("verify", "peft.first", "peft.second", "--jobs", "2", "--timeout", "20", "--json")
    assert set(verdicts(done).values()) == {"not needed"}


def test_all_adds_what_is_out_of_range_or_cannot_run(toy):
    toy.patch("peft.old", when=("peft<1",), reproduce="assert False, 'too quiet'")
    toy.patch("trl.absent", when=("trl",))
    assert verdicts(toy.cli("verify", "--json")) == {"peft.shout": "not needed"}
    done = toy.cli("verify", "--all", "--json", check=False)
    assert verdicts(done) == {"peft.old": "broken", "peft.shout": "not needed", "trl.absent": "not run"}
    assert "trl is not installed" in done.stdout and "the fault is there, but the patch is out of range" in done.stdout


def test_cuda_without_a_gpu_is_not_run(toy):
    toy.write("torch/__init__.py", "class cuda:\n    is_available = staticmethod(bool)")
    assert "not run  torch sees no CUDA device" in toy.cli("verify", "--device", "cuda").stdout


def test_an_unknown_id_names_the_nearest(toy):
    done = toy.cli("verify", "peft.shoot", check=False)
    assert done.returncode == 2 and "the nearest id is peft.shout" in one_line(done.stderr)


def test_with_nothing_installed_there_is_nothing_to_verify(empty):
    empty.real_patches()
    assert "nothing to verify" in empty.cli("verify").stdout
    assert set(verdicts(empty.cli("verify", "--all", "--json")).values()) == {"not run"}
