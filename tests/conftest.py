import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import packaging
import pytest
import wrapt

ROOT = Path(__file__).resolve().parent.parent

TOY_LIBRARY = """
def greet(name):
    return f"hello {name}"

class Greeter:
    def greet(self):
        return "hello"
"""

TOY_PATCH = """
from compatshim.patch import NotNeeded, Patch, announcer, marker

PATCH = Patch(
{declaration}
)

say = announcer(__name__)
took_effect = marker(__name__)

def shout(original, *args, **kwargs):
    took_effect()
    return original(*args, **kwargs) + "!"

def apply(edit):
{apply}

def reproduce(device, folder):
{reproduce}
"""


def clean_environment(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("COMPATSHIM", "PYTHON", "RANK"))}
    return {**kept, **variables}


def run(*command, cwd, check=True, **variables):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=clean_environment(**variables),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


class Sandbox:
    """An environment with the engine, no libraries and no patches, to be filled with toy ones."""

    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
        self.executable = folder / "env/bin/python"
        (self.site,) = (folder / "env/lib").glob("python*/site-packages")
        for dependency in (packaging, wrapt):
            (self.site / dependency.__name__).symlink_to(Path(dependency.__file__).parent)
        shutil.copytree(ROOT / "compatshim", self.site / "compatshim")
        self.write("compatshim/patches/__init__.py", "")
        self.write("compatshim-0.1.0.dist-info/RECORD", "compatshim/__init__.py,,\r\n")

    def write(self, path, text):
        (self.site / path).parent.mkdir(parents=True, exist_ok=True)
        (self.site / path).write_text(textwrap.dedent(text))

    def library(self, name="peft", version="1.0"):
        self.write(f"{name}/__init__.py", f'__version__ = "{version}"\nfrom {name}.core import greet, Greeter\n')
        self.write(f"{name}/core.py", TOY_LIBRARY)

    def patch(self, patch_id="peft.shout", apply='edit.wrap("greet", shout)', reproduce="pass", **fields):
        defaults = {"summary": "Shout.", "kind": "crash", "when": ("peft>=1",), "module": "peft.core"}
        fields = {**defaults, "symptom": "too quiet", "remedy": "Speak up.", **fields}
        source = TOY_PATCH.format(
            declaration="\n".join(f"    {name}={value!r}," for name, value in fields.items()),
            apply=textwrap.indent(textwrap.dedent(apply), "    "),
            reproduce=textwrap.indent(textwrap.dedent(reproduce), "    "),
        )
        self.write(f"compatshim/patches/{patch_id.replace('.', '/')}.py", source)

    def real_patches(self):
        shutil.copytree(ROOT / "patches", self.site / "compatshim/patches", dirs_exist_ok=True)

    def python(self, code, **options):
        return run(self.executable, "-c", textwrap.dedent(code), cwd=self.folder, **options)

    def cli(self, *arguments, **options):
        return run(self.executable, "-m", "compatshim", *arguments, cwd=self.folder, **options)

    def states(self, code="import compatshim, peft", **options):
        done = self.python(textwrap.dedent(code) + "\nimport json; print(json.dumps(compatshim.status()))", **options)
        return {patch["id"]: patch["state"] for patch in json.loads(done.stdout)["patches"]}


@pytest.fixture
def empty(tmp_path):
    return Sandbox(tmp_path)


@pytest.fixture
def toy(empty):
    """A toy `peft` whose greet() one patch makes shout."""
    empty.library()
    empty.patch()
    return empty


def one_line(text):
    assert len(text.splitlines()) == 1, text
    return text
