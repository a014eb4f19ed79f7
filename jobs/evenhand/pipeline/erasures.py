"""Keeps a run that is under way from publishing somebody who is erased meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager

from evenhand.errors import EvenhandError
from evenhand.ingest.erased import ErasedUsers
from evenhand.pipeline.run import Run
from evenhand.publish.erasure import work


class StaleAfterErasureError(EvenhandError):
    def __init__(self) -> None:
        super().__init__(
            "`evenhand forget` erased a user after this run had read the log, so its work was "
            "discarded. Start the run again from the beginning."
        )


def refuse_if_stale_after_erasure(run: Run) -> None:
    if work.stale_after_erasure(run.work, ErasedUsers.read(run.root)):
        raise StaleAfterErasureError


@contextmanager
def guard_against_erasure(run: Run, begins: bool = False) -> Iterator[None]:
    """Goes around each step of a run. `begins` marks the step that reads the log.

    `forget` cannot see what the step writes after it has looked, so a step that it overtook
    repeats the erasure when it ends. The next step then refuses to start.
    """
    if begins:
        work.stamp(run.work, ErasedUsers.read(run.root))
    known = ErasedUsers.read(run.root)
    refuse_if_stale_after_erasure(run)
    try:
        yield
    except Exception:
        # The step most likely failed because its tables were deleted under it.
        if _catch_up(run, known):
            raise StaleAfterErasureError from None
        raise
    _catch_up(run, known)


def _catch_up(run: Run, known: ErasedUsers) -> bool:
    """Repeats the erasure if the record is no longer the `known` one, and says whether it did."""
    if ErasedUsers.read(run.root) == known:
        return False
    from evenhand.publish.erasure.forget import forget

    if problems := forget(run.pipeline).problems:
        raise EvenhandError(
            "A user was erased during this run, and may remain in what it wrote; repeat that "
            f"`evenhand forget`. {' '.join(problems)}"
        )
    return True
