import random

import pytest
from conftest import one_line

from compatshim import catalog, settings


@pytest.mark.parametrize(
    ("variables", "shout", "costly"),
    [
        ({}, "active", "opt-in"),
        ({"COMPATSHIM": "off"}, "off", "off"),
        ({"COMPATSHIM": " OFF ", "COMPATSHIM_ENABLE": "*"}, "off", "off"),
        ({"COMPATSHIM_DISABLE": "peft.shout"}, "disabled", "opt-in"),
        ({"COMPATSHIM_ENABLE": "peft.costly"}, "active", "active"),
        ({"COMPATSHIM_ENABLE": "peft.*", "COMPATSHIM_DISABLE": " peft.shout, peft.c*,"}, "disabled", "disabled"),
    ],
)
def test_variables_choose_the_patches(toy, variables, shout, costly):
    toy.patch("peft.costly", kind="opt-in")
    marks = "!" * [shout, costly].count("active")
    code = f"import compatshim, peft; assert peft.greet('a') == 'hello a{marks}'"
    assert toy.states(code, **variables) == {"peft.shout": shout, "peft.costly": costly}


def test_enabling_does_not_override_the_range(toy):
    toy.library(version="0.1")
    assert toy.states(COMPATSHIM_ENABLE="peft.shout") == {"peft.shout": "not needed"}


def test_off_beats_activate(toy):
    assert toy.states("import compatshim, peft; compatshim.activate()", COMPATSHIM="off") == {"peft.shout": "off"}


@pytest.mark.parametrize("variable", ["COMPATSHIM_DISABLE", "COMPATSHIM_ENABLE"])
def test_an_unknown_id_names_the_nearest(toy, variable):
    toy.patch("peft.whisper")
    done = toy.python("import compatshim, peft", **{variable: "peft.shuot"})
    assert one_line(done.stderr) == "compatshim: no patch matches 'peft.shuot'; the nearest id is peft.shout.\n"


def test_a_switch_that_is_neither_on_nor_off_is_named(toy):
    assert "COMPATSHIM=of is neither" in one_line(toy.python("import compatshim, peft", COMPATSHIM="of").stderr)


@pytest.mark.parametrize(("text", "seconds"), [("", 30), ("2.5", 2.5), ("soon", 30), ("-1", 30), ("nan", 30)])
def test_rank_wait(monkeypatch, text, seconds):
    monkeypatch.setenv("COMPATSHIM_RANK_WAIT", text)
    assert settings.rank_wait() == seconds


def test_any_spelling_of_a_list_chooses_the_same_patches(monkeypatch):
    pick, ids = random.Random(0), list(catalog.files())
    for _ in range(200):
        named, library = pick.sample(ids, pick.randint(0, 6)), pick.choice(ids).partition(".")[0]
        words = pick.sample([*named, f"{library}.*"], len(named) + 1)
        cut = pick.randint(0, len(words))
        text = "".join(word + pick.choice([",", " ", " , ", ",,", "\n", ",\r\n"]) for word in words[:cut])
        monkeypatch.setenv("COMPATSHIM_DISABLE", text)
        read = settings.read(disable=pick.choice([list, iter, ",".join])(words[cut:]))
        expected = {patch_id for patch_id in ids if patch_id in named or patch_id.startswith(f"{library}.")}
        assert {patch_id for patch_id in ids if settings.matches(patch_id, read.disable)} == expected


def test_only_a_clear_word_moves_a_switch(monkeypatch):
    pick = random.Random(0)
    for _ in range(200):
        word = pick.choice(["on", "1", "yes", "off", "0", "False", "".join(pick.choices("ofn01 -é", k=4)) + "?"])
        text = pick.choice(["", " "]) + pick.choice([str.upper, str.lower, str.title])(word) + pick.choice(["", "\r"])
        monkeypatch.setenv("COMPATSHIM", text)
        monkeypatch.setenv("COMPATSHIM_STRICT", text)
        read = settings.read()
        assert (read.on, read.strict) == (word not in ("off", "0", "False"), word in ("on", "1", "yes"))
