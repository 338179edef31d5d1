"""What compatshim says in a job: one line, once, from one rank, on stderr."""

from __future__ import annotations

import logging
import os
import sys

RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")


class CurrentStderr(logging.Handler):
    """Follows sys.stderr when a notebook or a test replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is not None:
            logging.StreamHandler(sys.stderr).emit(record)


logger = logging.getLogger("compatshim")
logger.addHandler(CurrentStderr())
logger.propagate = False  # scripts often point the root logger at stdout, or silence it
if logger.level == logging.NOTSET:
    logger.setLevel(logging.WARNING)

_said: set[str] = set()


def warn(message: str, *, topic: str | None = None) -> None:
    """Say `message`, unless it or another on the same topic was said already."""
    if compiling() or (topic or message) in _said:
        return
    _said.add(topic or message)
    if _rank() == 0:
        logger.warning("compatshim: %s", " ".join(message.split()))


def compiling() -> bool:
    """Logging inside a traced function fails torch.compile(fullgraph=True)."""
    if "torch._dynamo" not in sys.modules:
        return False
    try:  # by the version, because torch 2.1 can't trace a probe of a module
        if sys.modules["torch.version"].__version__[:4] in ("1.13", "2.0.", "2.1.", "2.2."):
            return bool(sys.modules["torch._dynamo"].is_compiling())
        return bool(sys.modules["torch.compiler"].is_dynamo_compiling())
    except (AttributeError, KeyError):  # it is still being imported
        return False


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and hasattr(distributed, "get_rank") and distributed.is_initialized():
        return int(distributed.get_rank())
    values = (os.environ.get(name, "") for name in RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 0)
