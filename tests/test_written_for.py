import json
import random
import sys

import pytest
from conftest import run

from compatshim import era, written_for

REQUIREMENTS = """﻿# the paper's environment\r
--extra-index-url https://example.invalid/cu118\r
-r base.txt\r
Transformers[torch, sentencepiece] >= 4.31.0, <4.37  # not 4.37\r
sentence-transformers==2.2.2\r
transformers_stream_generator==0.0.4\r
-e git+https://example.invalid/huggingface/peft.git@v0.5.0#egg=peft\r
git+https://example.invalid/huggingface/accelerate.git@0f3a1b2\r
deepspeed==0.9.5 \\\r
    --hash=sha256:00ff\r
torch==1.13.1; python_version < "3"\r
torch==2.0.1+cu118; python_version >= "3"\r
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_requirements_file_as_people_write_it(tmp_path, encoding):
    (tmp_path / "requirements.txt").write_bytes(REQUIREMENTS.lstrip("﻿" * (encoding != "utf-8")).encode(encoding))
    (tmp_path / "base.txt").write_text("trl~=0.7.4\n-r requirements.txt\nnumpy")
    wanted = {"deepspeed": "0.9.5", "peft": "0.5.0", "torch": "2.0.1", "transformers": "4.31.0", "trl": "0.7.4"}
    assert written_for.read(str(tmp_path / "requirements.txt")) == wanted


@pytest.mark.parametrize(
    ("spec", "version"),
    [
        ("transformers==4.33.*", "4.33"),
        ("transformers>=4.30,<5,trl==0.7", "4.30"),
        (" trl==0.7 , transformers[a,b] == 4.40.0.dev0 ", "4.40.0"),
        ("transformers<5", "4.99"),
        ("transformers<4.46.0", "4.45.99"),
    ],
)
def test_pins(spec, version):
    assert written_for.read(spec)["transformers"] == version


def test_a_pyproject(tmp_path):
    (tmp_path / "pyproject.toml").write_text('dependencies = ["peft", "transformers==4.37.2",\n # "trl==0.1"\n]')
    assert written_for.read(str(tmp_path / "pyproject.toml")) == {"transformers": "4.37.2"}


@pytest.mark.parametrize(
    ("spec", "content", "cause"),
    [
        ("transformers=4.33", None, "'transformers=4.33'"),
        ("transfomers==4.33", None, "'transfomers==4.33'"),
        ("transformers==latest", None, "'transformers==latest'"),
        ("4.33", None, "can't read 4.33"),
        ("file", b"numpy\ntransformers\n", "gives no version"),
        ("file", b"numpy\ntransformers==four\n", "file:2"),
        ("file", b"-r other.txt", "other.txt"),
        ("file", b"PK\3\4\0\0", "not a text file"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, monkeypatch, spec, content, cause):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / spec).write_bytes(content)
    with pytest.raises(written_for.UnreadableSpec, match=cause):
        written_for.read(spec)


def test_any_text_gives_versions_or_the_one_error(tmp_path):
    chance = random.Random(0)
    pieces = [
        "transformers",
        "trl",
        "==",
        ">=",
        "<",
        "4.33",
        "0",
        ".",
        "*",
        ",",
        " ",
        "[",
        "]",
        ";",
        "\n",
        "-r ",
        "\\",
        "://",
        "@",
    ]
    read = 0
    for _ in range(2000):
        text = chance.choice(["", "trl==0.7\n"]) + "".join(chance.choices(pieces, k=chance.randint(1, 7)))
        (tmp_path / "file").write_text(text)
        for spec in (text, str(tmp_path / "file")):
            try:
                pins = written_for.read(spec)
            except written_for.UnreadableSpec:
                continue
            read += 1
            assert written_for.read(",".join(f"{name}=={version}" for name, version in pins.items())) == pins
    assert read > 500


def test_a_library_that_is_left_out_is_dated_by_the_others(monkeypatch):
    monkeypatch.setattr(era, "_evidence", {})  # other tests use removed names in this process
    try:
        era.declare([("trl", "0.12")])
        assert era.declared("transformers<5.0") and not era.declared("transformers<4.46")
        era.declare([("transformers", "5.27")])
        assert not era.declared("trl<0.29") and not era.is_old()
    finally:
        era.declare([])


def test_run_passes_pins_on_and_stops_at_a_bad_spec(tmp_path):
    (tmp_path / "requirements.txt").write_text("transformers==4.33.2\n")
    compatshim = (sys.executable, "-m", "compatshim")
    done = run(
        *compatshim, "run", "--written-for", "requirements.txt", "--", *compatshim, "report", "--json", cwd=tmp_path
    )
    report = json.loads(done.stdout)
    states = {patch["id"]: patch["state"] for patch in report["patches"]}
    assert report["written_for"] == {"transformers": "4.33.2"} and states["transformers.old_loss_averaging"] == "ready"
    done = run(*compatshim, "run", "--written-for", "missing.txt", "--", "true", cwd=tmp_path, check=False)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "missing.txt" in done.stderr


def test_a_bad_variable_stops_the_job_at_the_first_library(tmp_path):
    code = "import compatshim, accelerate"
    done = run(sys.executable, "-c", code, cwd=tmp_path, check=False, COMPATSHIM_WRITTEN_FOR="transformers=4")
    assert done.returncode == 1 and "COMPATSHIM_WRITTEN_FOR: 'transformers=4'" in done.stderr
