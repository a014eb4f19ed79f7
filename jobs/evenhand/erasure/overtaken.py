"""Keeps a run that is under way from publishing somebody who is erased meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager

from evenhand.erased import Erased
from evenhand.erasure import work
from evenhand.errors import EvenhandError
from evenhand.runs.run import Run


class OvertakenError(EvenhandError):
    def __init__(self) -> None:
        super().__init__(
            "`evenhand forget` erased a user after this run had read the log, so its work was "
            "discarded. Start the run again from the beginning."
        )


def refuse_if_overtaken(run: Run) -> None:
    if work.is_stale(run.work, Erased.read(run.root)):
        raise OvertakenError


@contextmanager
def heeding_erasures(run: Run, begins: bool = False) -> Iterator[None]:
    """Goes around each step of a run. `begins` marks the step that reads the log.

    `forget` cannot see what the step writes after it has looked, so a step that it overtook
    repeats the erasure when it ends. The next step then refuses to start.
    """
    if begins:
        work.stamp(run.work, Erased.read(run.root))
    known = Erased.read(run.root)
    refuse_if_overtaken(run)
    try:
        yield
    except Exception:
        # The step most likely failed because its tables were deleted under it.
        if _catch_up(run, known):
            raise OvertakenError from None
        raise
    _catch_up(run, known)


def _catch_up(run: Run, known: Erased) -> bool:
    """Repeats the erasure if the record is no longer the `known` one, and says whether it did."""
    if Erased.read(run.root) == known:
        return False
    from evenhand.erasure.forget import forget

    if problems := forget(run.pipeline).problems:
        raise EvenhandError(
            "A user was erased during this run, and may remain in what it wrote; repeat that "
            f"`evenhand forget`. {' '.join(problems)}"
        )
    return True
