"""The hazards of hooking imports."""

import pytest
from conftest import one_line


def test_the_import_loads_two_modules_and_prints_nothing(toy):
    done = toy.python(
        "import sys; before = set(sys.modules); import compatshim; print(*sorted(set(sys.modules) - before))"
    )
    assert (done.stdout, done.stderr) == ("compatshim compatshim.trigger\n", "")


def test_looking_for_a_library_does_not_load_the_engine(toy):
    toy.python("""
        import compatshim, importlib.util, sys
        assert importlib.util.find_spec("peft").loader.get_filename().endswith("__init__.py")
        assert importlib.util.find_spec("trl") is None
        assert "compatshim.engine" not in sys.modules
    """)


def test_the_real_loader_is_back_before_the_module_runs(toy):
    toy.write("peft/data.txt", "kept")
    toy.write(
        "peft/core.py", "LOADERS = {type(__loader__).__name__, type(__spec__.loader).__name__}\nGreeter = greet = len"
    )
    toy.python("""
        import compatshim, importlib.resources, peft
        assert peft.core.LOADERS == {"SourceFileLoader"}
        assert importlib.resources.files("peft").joinpath("data.txt").read_text() == "kept"
    """)


def test_threads_that_import_at_once_neither_deadlock_nor_miss_a_patch(toy):
    toy.library("trl")
    toy.patch("trl.shout", module="trl.core", when=("trl",))
    wait_for_a_thread = """
        import threading
        thread = threading.Thread(target=__import__, args=("trl",))
        thread.start(); thread.join()
        edit.wrap("greet", shout)
    """
    toy.patch(apply=wait_for_a_thread)
    for _ in range(5):
        toy.python("""
            import compatshim, faulthandler, sys, threading
            faulthandler.dump_traceback_later(30, exit=True)
            sys.setswitchinterval(1e-5)
            names = ("peft", "trl", "compatshim.engine")
            threads = [threading.Thread(target=__import__, args=(name,)) for name in names]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            import peft, trl
            assert peft.greet("a") == trl.greet("a") == "hello a!"
        """)


def test_a_patch_applies_while_the_parent_is_half_imported(toy):
    toy.patch(apply='import sys\nassert not hasattr(sys.modules["peft"], "greet")\nedit.wrap("greet", shout)')
    assert toy.python("import compatshim, peft; print(peft.greet('a'))").stdout == "hello a!\n"


def test_a_reload_is_patched_once(toy):
    toy.patch(apply='edit.wrap("greet", shout)\nedit.wrap("Greeter.greet", shout)')
    toy.python("""
        import compatshim, importlib, peft
        importlib.reload(peft.core)
        assert peft.core.greet("a") == peft.greet("a") == "hello a!" and peft.core.Greeter().greet() == "hello!"
        compatshim.deactivate()
        assert (peft.core.greet("a"), peft.greet("a"), peft.core.Greeter().greet()) == ("hello a", "hello a", "hello")
    """)


@pytest.mark.parametrize("order", ["import compatshim; hook()", "hook(); import compatshim"])
def test_it_works_beside_wrapts_own_import_hooks(toy, order):
    done = toy.python(f"""
        import wrapt
        hook = lambda: wrapt.register_post_import_hook(lambda module: print("seen"), "peft.core")
        {order}
        import peft
        print(peft.greet("a"))
    """)
    assert done.stdout == "seen\nhello a!\n"


def test_the_late_sweep_wakes_no_lazy_module(toy):
    toy.write("sleeper.py", "raise SystemExit('woken')")
    toy.python("""
        import importlib.util, sys, peft
        spec = importlib.util.find_spec("sleeper")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        sys.modules["sleeper"], sys.modules["blocked"] = importlib.util.module_from_spec(spec), None
        spec.loader.exec_module(sys.modules["sleeper"])
        import compatshim
        assert peft.greet("a") == "hello a!"
    """)


def test_a_broken_library_raises_its_own_error(toy):
    toy.write("peft/core.py", "raise OSError('libcuda.so is missing')")
    done = toy.python("import compatshim, peft", check=False)
    assert done.stderr.endswith("OSError: libcuda.so is missing\n") and "compatshim:" not in done.stderr
    assert "peft.shout" in toy.cli("report").stdout


@pytest.mark.parametrize("imports", ["compatshim, peft, trl", "peft, compatshim, trl"])
def test_a_missing_dependency_costs_one_line_and_no_import(toy, imports):
    toy.library("trl")
    (toy.site / "wrapt").unlink()
    done = toy.python(f"import {imports}; print(peft.greet('a'))")
    assert done.stdout == "hello a\n" and "No module named 'wrapt'" in one_line(done.stderr)
    assert "No module named 'wrapt'" in one_line(toy.cli("report", check=False).stderr)
