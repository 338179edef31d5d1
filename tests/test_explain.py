import io
import random
import sys
import tracemalloc

import pytest
from conftest import run

from compatshim import logs, signatures

RNG = """Traceback (most recent call last):
  File "/env/site-packages/transformers/trainer.py", line 3100, in _load_rng_state
  File "/env/site-packages/torch/cuda/random.py", line 74, in cb
IndexError: tuple index out of range
"""
OWN = (
    'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\nIndexError: tuple index out of range\n'
)


def answers(log):
    return list(signatures.answers(logs.errors(io.BytesIO(log if isinstance(log, bytes) else log.encode()))))


def of_rank(rank, text):
    return [f"[rank{rank}]: {line}\n" for line in text.splitlines()]


@pytest.mark.parametrize(
    "log",
    [
        RNG.replace("\n", "\r\n"),
        RNG.replace("\n", " "),
        RNG.replace("/", "\\"),
        RNG.replace(" ", "\xa0"),
        RNG.encode("utf-16"),
        RNG.encode("utf-16-be"),
        b"\xff\x00\x80 10%|##  | 1/10\r" + RNG.encode().rstrip(),
        RNG.replace("IndexError", "\x1b[1;35mIndexError\x1b[0m").replace("random", "\x1b[32mrandom\x1b[0m"),
        "".join(line for lines in zip(*(of_rank(rank, RNG) for rank in range(8))) for line in lines),
    ],
    ids=[
        "CRLF",
        "one line",
        "Windows",
        "web page",
        "UTF-16",
        "UTF-16 without a mark",
        "stray bytes",
        "colour",
        "eight ranks",
    ],
)
def test_logs_as_people_have_them(log):
    assert answers(log) == ["torch.rng_fewer_gpus"]


@pytest.mark.parametrize(
    "log",
    [
        OWN,
        RNG.replace("IndexError: tuple index out of range", "KeyboardInterrupt") + OWN,
        "".join([*of_rank(1, OWN)[:2], *of_rank(0, RNG)[:3], of_rank(1, OWN)[2]]),
        "ImportError: cannot import name 'Trainr' from 'transformers'",
        "TypeError: Job.__init__() got an unexpected keyword argument 'tokenizer'",
        "TypeError: TrainingArguments.__init__() got an unexpected keyword argument 'learning_rat'",
    ],
)
def test_a_look_alike_is_not_claimed(log):
    assert answers(log) == []


def test_an_error_is_found_wherever_the_chunks_end(monkeypatch):
    chance = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr(logs, "CHUNK", chance.randint(1, 5000))
        noise = [chance.randbytes(chance.randint(0, 3000)) for _ in range(2)]
        error = RNG.replace("Error", "\x1b[31mError\x1b[0m").encode(chance.choice(["utf-8", "utf-16"]))
        assert answers(b"\n".join([noise[0], error, noise[1]])) == ["torch.rng_fewer_gpus"]


def test_memory_does_not_grow_with_the_log(tmp_path):
    (tmp_path / "log").write_bytes(b"x" * (40 << 20) + RNG.encode())
    tracemalloc.start()
    with (tmp_path / "log").open("rb") as log:
        found = signatures.answers(logs.errors(log))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(found) == ["torch.rng_fewer_gpus"] and peak < 12 << 20


def test_the_command(tmp_path):
    def explain(what):
        return run(sys.executable, "-m", "compatshim", "explain", what, cwd=tmp_path, check=False)

    error = "TypeError: TrainingArguments.__init__() got an unexpected keyword argument 'evaluation_strategy'"
    (tmp_path / "job.log").write_text("".join(f"[rank{rank}]: {error}\n" for rank in range(8)))
    (tmp_path / "own.log").write_text(OWN)
    found = explain("job.log")
    assert found.returncode == 0 and found.stdout.count(error) == found.stdout.count("Permanent fix") == 1
    assert "transformers.removed_arguments" in found.stdout and "It applies" in found.stdout
    assert explain("own.log").returncode == 1
    assert "Cause: torch 2.7 dropped" in explain("torch.scheduler_verbose").stdout
    for what, cause in (("missing.log", "No such file"), (".", "directory"), ("torch.scheduler_verbos", "nearest id")):
        refused = explain(what)
        assert refused.returncode == 2 and cause in refused.stderr and refused.stderr.count("\n") == 1
