"""Brings our own errors back from the executors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from evenhand.errors import EvenhandError, InputError

_RAISED = re.compile(r"^evenhand\.\w+\.(?:InputError|OwnCodeError): (.+)", re.MULTILINE)


@contextmanager
def task_errors() -> Iterator[None]:
    """Spark buries a task's `InputError` in stack traces. This raises it again by itself."""
    try:
        yield
    except EvenhandError:
        raise
    except Exception as error:
        if found := _RAISED.search(str(error)):
            raise InputError(found[1]) from None
        raise
