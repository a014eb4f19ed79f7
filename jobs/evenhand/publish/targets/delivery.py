from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from evenhand.errors import EvenhandError, InputError


@contextmanager
def ignoring_outages() -> Iterator[None]:
    """Lets only refusals through. A target that is down may be back when the lists are ready."""
    try:
        yield
    except InputError:
        raise
    except EvenhandError:
        return
