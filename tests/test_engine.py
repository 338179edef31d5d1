import shutil

import pytest
from conftest import one_line

GREET = "print(peft.greet('you'), peft.core.greet('you'))"


@pytest.mark.parametrize(
    ("imports", "state"), [("import compatshim, peft", "active"), ("import peft, compatshim", "late")]
)
def test_either_import_order_patches_every_binding(toy, imports, state):
    done = toy.python(f"{imports}; {GREET}")
    assert (done.stdout, done.stderr) == ("hello you! hello you!\n", "")
    assert toy.states(imports) == {"peft.shout": state}


def test_late_activation_reaches_a_name_that_the_script_imported(toy):
    assert toy.python("from peft import greet; import compatshim; print(greet('you'))").stdout == "hello you!\n"


@pytest.mark.parametrize("imports", ["compatshim, peft", "peft, compatshim"])
def test_a_follow_up_on_an_imported_name_hides_no_other_patch(toy, imports):
    ask = 'lambda there: there.wrap("greet", lambda original, name: original(name) + "?")'
    toy.patch("peft.ask", f'edit.also("peft", {ask})', also=("peft",))
    assert toy.python(f"import {imports}; print(peft.greet('you'))").stdout == "hello you!?\n"


def test_python_started_in_a_clone_finds_the_clones_patches(toy):
    shutil.copytree(toy.site / "compatshim", toy.folder / "compatshim")
    (toy.folder / "compatshim/patches").rename(toy.folder / "patches")
    (toy.folder / "pyproject.toml").touch()
    assert toy.python("import compatshim, peft; print(peft.greet('you'))").stdout == "hello you!\n"


def test_a_patch_waits_for_its_module_and_status_imports_no_library(toy):
    code = "import compatshim, sys; compatshim.status(); assert 'peft' not in sys.modules"
    assert toy.states(code) == {"peft.shout": "ready"}


def test_activating_again_wraps_once(toy):
    code = f"import compatshim, peft, importlib; compatshim.activate(); importlib.reload(compatshim); {GREET}"
    assert toy.python(code).stdout == "hello you! hello you!\n"


def test_deactivate_restores_the_original_and_activate_patches_again(toy):
    toy.python("""
        import peft
        original = peft.greet
        import compatshim
        held = [peft.greet]
        compatshim.deactivate()
        assert peft.greet is peft.core.greet is original
        assert held[0]("you") == "hello you"
        assert compatshim.status()["patches"][0]["state"] == "off"
        compatshim.activate()
        assert peft.greet("you") == "hello you!"
    """)


def test_deactivate_before_the_import_patches_nothing(toy):
    assert (
        toy.python(f"import compatshim; compatshim.deactivate(); import peft; {GREET}").stdout
        == "hello you hello you\n"
    )


def test_undo_keeps_a_wrapper_that_someone_else_put_on_top(toy):
    toy.python("""
        import compatshim, peft.core
        inner = peft.core.greet
        peft.core.greet = lambda name: inner(name).upper()
        compatshim.deactivate()
        assert peft.core.greet("you") == "HELLO YOU"
    """)


def test_one_of_two_stacked_patches_can_be_switched_off(toy):
    toy.patch("peft.ask", apply='edit.wrap("greet", lambda original, name: original(name) + "?")')
    toy.python("""
        import compatshim, peft
        assert peft.greet("you") == "hello you?!"
        compatshim.activate(disable="peft.ask")
        assert peft.greet("you") == "hello you!"
        compatshim.activate(disable=["peft.sh*"])
        assert peft.greet("you") == "hello you?"
    """)


FAILING = 'edit.wrap("Greeter.greet", shout)\nedit.wrap("absent", shout)'


def test_a_failing_patch_is_rolled_back_with_one_warning_and_the_others_stay(toy):
    toy.patch("peft.failing", apply=FAILING)
    done = toy.python(f"import compatshim, peft; print(peft.Greeter().greet()); {GREET}")
    assert done.stdout == "hello\nhello you! hello you!\n"
    assert "peft.failing failed to apply" in one_line(done.stderr) and "absent" in done.stderr
    assert toy.states() == {"peft.failing": "failed", "peft.shout": "active"}


@pytest.mark.parametrize("imports", ["import compatshim, peft", "import peft, compatshim"])
def test_strict_mode_raises(toy, imports):
    toy.patch("peft.failing", apply=FAILING)
    done = toy.python(imports, check=False, COMPATSHIM_STRICT="1")
    assert done.returncode == 1 and "PatchError: compatshim: peft.failing failed" in done.stderr


@pytest.mark.parametrize("source", ["def broken(:", "PATCH = Patch(\n    kind=compute(),\n)\n"])
def test_an_unreadable_patch_file_fails_alone(toy, source):
    toy.write("compatshim/patches/peft/damaged.py", source)
    assert toy.states() == {"peft.damaged": "failed", "peft.shout": "active"}


def test_a_patch_file_with_windows_line_ends_applies(toy):
    path = toy.site / "compatshim/patches/peft/shout.py"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert toy.states() == {"peft.shout": "active"}


def test_a_range_may_span_lines_with_comments(toy):
    path = toy.site / "compatshim/patches/peft/shout.py"
    spread = '(\n        "peft>=1",  # not "peft>=2"\n        "peft<{}",\n    )'
    source = path.read_text()
    for limit, state in (("1.1", "active"), ("1.0", "not needed")):
        path.write_text(source.replace("('peft>=1',)", spread.format(limit)))
        assert toy.states() == {"peft.shout": state}


ONCE_OLD = 'edit.wrap_once_old("Greeter.{}", shout)'
EVIDENCE = "from compatshim import era; era.note('name', 'peft 0.9')"


@pytest.mark.parametrize(
    ("then", "written_for", "greeting"),
    [
        ("pass", "", "hello"),
        ("pass", "transformers==4.33", "hello!"),
        (f"{EVIDENCE}; {EVIDENCE}", "", "hello!"),
        (f"{EVIDENCE}; compatshim.deactivate()", "", "hello"),
        (f"compatshim.deactivate(); {EVIDENCE}", "", "hello"),
    ],
)
def test_a_wrapper_for_old_scripts_waits_until_the_script_is_known_as_one(toy, then, written_for, greeting):
    toy.patch(apply=ONCE_OLD.format("greet"))
    code = f"import compatshim, peft; {then}; print(peft.Greeter().greet())"
    assert toy.python(code, COMPATSHIM_WRITTEN_FOR=written_for).stdout == f"{greeting}\n"


def test_a_wrapper_for_old_scripts_that_has_no_target_fails_at_once(toy):
    toy.patch(apply=ONCE_OLD.format("missing"))
    assert toy.states(f"import compatshim, peft; {EVIDENCE}") == {"peft.shout": "failed"}


def test_patches_share_one_finder_which_goes_with_the_last_of_them(toy):
    for name in ("first", "second"):
        toy.patch(f"peft.{name}", apply=f'edit.alias_module("peft.{name}", "peft.core")')
    code = """
        import compatshim, importlib.util, peft, sys
        def look():
            finders = sum(finder.__module__ == "compatshim.finders" for finder in sys.meta_path)
            print(finders, *(name for name in ("first", "second") if importlib.util.find_spec(f"peft.{name}")))
        import peft.first, peft.second
        look()
        compatshim.activate(disable=["peft.first"])
        look()
        compatshim.deactivate()
        look()
    """
    assert toy.python(code).stdout == "1 first second\n1 second\n0\n"


def test_a_probe_can_veto(toy):
    toy.patch(apply='edit.wrap("greet", shout)\nraise NotNeeded("fixed upstream")')
    done = toy.python(f"import compatshim, peft; {GREET}; print(compatshim.status()['patches'][0]['reason'])")
    assert (done.stdout, done.stderr) == ("hello you hello you\nfixed upstream\n", "")


def test_a_patch_that_is_out_of_range_is_never_imported(toy):
    toy.library(version="0.9")
    code = "import compatshim, peft, sys; assert 'compatshim.patches.peft.shout' not in sys.modules"
    assert toy.states(code) == {"peft.shout": "not needed"}


ALSO = 'edit.wrap("greet", shout)\nedit.also("trl.core", lambda edit: edit.wrap({!r}, shout))'


@pytest.mark.parametrize("imports", ["compatshim, peft, trl", "compatshim, trl, peft", "trl, peft, compatshim"])
def test_a_patch_can_span_two_libraries(toy, imports):
    toy.library("trl")
    toy.patch(apply=ALSO.format("greet"), also=("trl.core",))
    assert toy.python(f"import {imports}; print(peft.greet('a'), trl.greet('b'))").stdout == "hello a! hello b!\n"


def test_the_second_module_may_be_the_one_that_imports_the_first(toy):
    toy.library("trl")
    toy.write("trl/core.py", "import peft\ndef greet(name): return name\nclass Greeter: pass")
    toy.patch(apply=ALSO.format("greet"), also=("trl.core",))
    assert toy.python("import compatshim, trl; print(trl.greet('b'))").stdout == "b!\n"


@pytest.mark.parametrize(("name", "declared"), [("absent", ("trl.core",)), ("greet", ())])
def test_a_failure_in_the_second_module_undoes_the_first(toy, name, declared):
    toy.library("trl")
    toy.patch(apply=ALSO.format(name), also=declared)
    assert toy.states("import compatshim, peft, trl; assert peft.greet('a') == 'hello a'") == {"peft.shout": "failed"}


@pytest.mark.parametrize(("rank", "said"), [("0", "compatshim: peft.shout: two lines\n"), ("1", "")])
def test_a_message_is_one_line_once_from_one_rank(toy, rank, said):
    toy.patch(apply='edit.wrap("greet", lambda original, name: say("two\\nlines"))')
    code = """
        import compatshim, logging, peft, sys
        logging.basicConfig(stream=sys.stdout)
        peft.greet(1), peft.greet(2)
    """
    done = toy.python(code, RANK=rank)
    assert (done.stdout, done.stderr) == ("", said)
