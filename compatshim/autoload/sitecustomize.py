"""`compatshim run` puts this folder on PYTHONPATH, where a Python of any version may find it. Keep it alone here."""

import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))


def activate():
    # type: () -> None
    import importlib.machinery
    import importlib.util

    # A child in another environment gets the launcher's copy, and nothing else from the launcher's packages.
    spec = importlib.util.find_spec("compatshim")
    if spec is not None and spec.origin is not None:
        __import__("compatshim")
        return
    spec = importlib.machinery.PathFinder.find_spec("compatshim", [os.path.dirname(os.path.dirname(HERE))])
    if spec is not None and spec.loader is not None:
        sys.modules["compatshim"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["compatshim"])


def run_the_next_sitecustomize():
    # type: () -> None
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(HERE)]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


try:
    if sys.version_info >= (3, 9):  # noqa: UP036
        activate()
except Exception as error:
    sys.stderr.write("compatshim: could not activate in " + sys.executable + ": " + repr(error) + "\n")
run_the_next_sitecustomize()
