"""Keeps a run that is under way from publishing a user who is erased meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager

from evenhand.errors import EvenhandError
from evenhand.ingest.erased import ErasedUsers
from evenhand.pipeline.run import Run
from evenhand.publish.erasure.forget import forget, stale_after_erasure, stamp_work_folder


class StaleAfterErasureError(EvenhandError):
    """A user was erased after the run had read the log."""

    def __init__(self) -> None:
        super().__init__(
            "`evenhand forget` erased a user after this run had read the log, so its work was "
            "discarded. Start the run again from the beginning."
        )


@contextmanager
def guard_against_erasure(run: Run, begins: bool = False) -> Iterator[None]:
    """Wraps each stage of a run. `begins` marks the stage that reads the log.

    `forget` cannot see what a stage writes later. So a stage during which a user was erased repeats
    the erasure when it ends, and the next stage refuses to start.
    """
    if begins:
        stamp_work_folder(run.work, ErasedUsers.read(run.root))
    erased_before = ErasedUsers.read(run.root)
    refuse_if_stale_after_erasure(run)
    try:
        yield
    except Exception:
        # The stage most likely failed because `forget` deleted its tables.
        if _repeat_new_erasure(run, erased_before):
            raise StaleAfterErasureError from None
        raise
    _repeat_new_erasure(run, erased_before)


def refuse_if_stale_after_erasure(run: Run) -> None:
    if stale_after_erasure(run.work, ErasedUsers.read(run.root)):
        raise StaleAfterErasureError


def _repeat_new_erasure(run: Run, erased_before: ErasedUsers) -> bool:
    """Repeats the erasure if more users have been erased since, and says whether it did."""
    if ErasedUsers.read(run.root) == erased_before:
        return False
    if problems := forget(run.pipeline).problems:
        raise EvenhandError(
            "A user was erased during this run, and may remain in what it wrote; repeat that "
            f"`evenhand forget`. {' '.join(problems)}"
        )
    return True
