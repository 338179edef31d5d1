from __future__ import annotations

from typing import Any


def will_retry(trainer: Any, error: Exception) -> bool:
    """Whether accelerate answers this error of the training loop with a smaller batch."""
    from accelerate.utils.memory import should_reduce_batch_size

    return bool(trainer.args.auto_find_batch_size and should_reduce_batch_size(error))
