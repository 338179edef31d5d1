import pytest
from conftest import one_line

from compatshim import settings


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
