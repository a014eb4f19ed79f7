"""Brings our own errors back from the executors, and outlasts the loss of one."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from evenhand.errors import EvenhandError, InputError

_RAISED = re.compile(r"^evenhand\.\w+\.(?:InputError|OwnCodeError): (.+)", re.MULTILINE)
LOSSES_SURVIVED = 3

T = TypeVar("T")


@contextmanager
def unwrap_task_errors() -> Iterator[None]:
    """Spark buries a task's `InputError` in stack traces. This raises it again by itself."""
    try:
        yield
    except EvenhandError:
        raise
    except Exception as error:
        if found := _RAISED.search(str(error)):
            raise InputError(found[1]) from None
        raise


def retry_on_lost_executor(work: Callable[[], T]) -> T:
    """Does `work` again if an executor took a local checkpoint along, which Spark cannot redo."""
    for _ in range(LOSSES_SURVIVED):
        try:
            return work()
        except Exception as error:
            if not re.search(r"Checkpoint block \w+ not found", str(error)):
                raise
    return work()
