"""sitecustomize, `run`, `enable` and `disable`."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from conftest import clean_environment, one_line, run

GREET = "import peft; print(peft.greet('a'))"


def test_a_sitecustomize_activates(toy):
    toy.write("sitecustomize.py", "import compatshim")
    assert toy.python(GREET).stdout == "hello a!\n"


def test_installing_alone_changes_nothing(toy):
    assert toy.python(GREET).stdout == "hello a\n"


def test_run_reaches_grandchildren(toy):
    launcher = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {GREET!r}])"
    assert toy.cli("run", "--", toy.executable, "-c", launcher).stdout == "hello a!\n"


@pytest.mark.parametrize("where", ["site-packages", "PYTHONPATH"])
def test_run_chains_to_the_existing_sitecustomize_once_even_when_nested(toy, where):
    folder = "extra" if where == "PYTHONPATH" else "."
    toy.write(f"{folder}/sitecustomize.py", "import sys; sys.customized = getattr(sys, 'customized', 0) + 1; MINE = 1")
    code = f"{GREET}; import sys, sitecustomize; print(sys.customized, sitecustomize.MINE)"
    nested = [toy.executable, "-m", "compatshim", "run", "--", toy.executable, "-c", code]
    done = toy.cli("run", "--", *nested, **({"PYTHONPATH": str(toy.site / folder)} if folder == "extra" else {}))
    assert (done.stdout, done.stderr) == ("hello a!\n1 1\n", "")


def test_run_exports_one_folder_that_holds_only_the_stub(toy):
    exported = toy.cli("run", "--", "sh", "-c", 'printf %s "$PYTHONPATH"').stdout
    assert set(os.listdir(exported)) - {"__pycache__"} == {"sitecustomize.py"}


def test_run_leaves_a_python_from_another_environment_working(toy, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "other", cwd=tmp_path)
    code = "import importlib.util; print(importlib.util.find_spec('wrapt'))"
    done = toy.cli("run", "--", tmp_path / "other/bin/python", "-c", code)
    assert (done.stdout, done.stderr) == ("None\n", "")


def test_run_passes_arguments_and_the_exit_status(toy):
    done = toy.cli("run", "--", "sh", "-c", 'echo "$@"; exit 7', "sh", "--json", "--", "-h", check=False)
    assert (done.returncode, done.stdout) == (7, "--json -- -h\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_run_passes_signals(toy, number):
    command = [toy.executable, "-m", "compatshim", "run", "--", "sh", "-c", "echo started; exec sleep 20"]
    with subprocess.Popen(command, cwd=toy.folder, env=clean_environment(), stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(number)
        assert child.wait() == -number


def test_run_names_a_command_that_is_absent_or_not_executable(toy):
    (toy.folder / "train.py").touch()
    absent, plain = (toy.cli("run", "--", command, check=False) for command in ("torchrn", "./train.py"))
    assert (absent.returncode, absent.stderr) == (127, "compatshim: command not found: torchrn\n")
    assert (plain.returncode, plain.stderr) == (126, "compatshim: cannot run ./train.py: Permission denied\n")


def test_enable_and_disable_are_idempotent_and_leave_nothing(toy):
    record = toy.site / "compatshim-0.1.0.dist-info/RECORD"
    files, listed = set(os.listdir(toy.site)), record.read_bytes()
    for _ in range(2):
        toy.cli("enable")
        assert toy.python(GREET).stdout == "hello a!\n"
        assert sorted(record.read_text().split()) == [
            "compatshim.pth,,",
            "compatshim.start,,",
            "compatshim/__init__.py,,",
        ]
    assert toy.python(GREET, COMPATSHIM="off").stdout == "hello a\n"
    for _ in range(2):
        toy.cli("disable")
        assert toy.python(GREET).stdout == "hello a\n"
    assert (set(os.listdir(toy.site)), record.read_bytes()) == (files, listed)


def test_the_start_file_names_a_callable_that_activates(toy):
    toy.cli("enable")
    entry = (toy.site / "compatshim.start").read_text().strip()
    toy.cli("disable")
    assert toy.python(f"import pkgutil; pkgutil.resolve_name({entry!r})(); {GREET}").stdout == "hello a!\n"


def test_enable_does_not_write_through_a_hard_link_into_a_package_cache(toy):
    os.link(toy.site / "compatshim-0.1.0.dist-info/RECORD", toy.folder / "cached")
    toy.cli("enable")
    assert "pth" not in (toy.folder / "cached").read_text()


def test_a_start_file_that_outlives_the_package_is_silent(toy):
    toy.cli("enable")
    shutil.rmtree(toy.site / "compatshim")
    done = toy.python(GREET)
    assert (done.stdout, done.stderr) == ("hello a\n", "")


def test_enable_in_a_read_only_environment_names_the_cause(toy):
    code = """
        import errno, sys
        def refuse_writes(event, arguments):  # permissions would not stop root
            if event == "open" and "w" in str(arguments[1]):
                raise OSError(errno.EROFS, "Read-only file system")
        from compatshim.cli import main
        sys.addaudithook(refuse_writes)
        sys.exit(main(["enable"]))
    """
    done = toy.python(code, check=False)
    assert done.returncode == 1 and f"cannot write to {toy.site} (Read-only file system)" in one_line(done.stderr)
    assert not list(toy.site.glob("compatshim.*"))
