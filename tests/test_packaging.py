"""The package as users get it: installed outside the checkout, from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from conftest import ROOT, run

from compatshim import catalog


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Snapshot"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_holds_the_source_that_git_has_and_two_dependencies(repository, wheel):
    tracked = run("git", "ls-files", "compatshim", "patches", cwd=repository).stdout.split()
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
        metadata = next(archive.read(name) for name in archive.namelist() if name.endswith("METADATA")).decode()
    assert shipped == {name if name.startswith("compatshim/") else f"compatshim/{name}" for name in tracked}
    required = [line for line in metadata.splitlines() if line.startswith("Requires-Dist") and "extra ==" not in line]
    assert required == ["Requires-Dist: packaging>=20", "Requires-Dist: wrapt>=1.16"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_reports_runs_verifies_and_uninstalls_without_a_trace(source, repository, wheel, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/compatshim"
    pip = (sys.executable, "-m", "pip", "--python", python, "-q")
    run(*pip, "install", wheel if source == "wheel" else f"git+{repository.as_uri()}", cwd=tmp_path)

    report = json.loads(run(command, "report", "--json", cwd=tmp_path).stdout)
    assert {patch["id"] for patch in report["patches"]} == catalog.files().keys()
    active = "import sys; print('compatshim' in sys.modules)"
    assert run(command, "run", "--", python, "-c", active, cwd=tmp_path).stdout == "True\n"

    (site,) = (tmp_path / "env/lib").glob("python*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))  # borrows torch, but not the editable install
    (result,) = json.loads(run(command, "verify", "torch.rng_fewer_gpus", "--json", cwd=tmp_path).stdout)["results"]
    assert (result["verdict"], result["stand_in"]) == ("proven", True) and "stand-in" in result["note"]
    os.remove(site / "libraries.pth")

    run(command, "enable", cwd=tmp_path)
    assert run(python, "-c", active, cwd=tmp_path).stdout == "True\n"
    run(*pip, "uninstall", "-y", "compatshim", cwd=tmp_path)
    assert not list((tmp_path / "env").rglob("*compatshim*"))
    assert run(python, "-c", active, cwd=tmp_path).stdout == "False\n"
