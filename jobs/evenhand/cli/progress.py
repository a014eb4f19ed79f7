"""Shows which stage is running: a live bar on a terminal, a line a stage anywhere else."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

from evenhand.cli.console import errors


@contextmanager
def stage_progress(stages: Sequence[str]) -> Iterator[Callable[[str], None]]:
    """Yields the function to call as each stage starts."""
    columns = (SpinnerColumn(), "{task.description:<12}", BarColumn(), TimeElapsedColumn())
    live = errors.is_terminal
    with Progress(*columns, console=errors, transient=True, disable=not live) as progress:
        task = progress.add_task("", total=len(stages))

        def advance(stage: str) -> None:
            progress.update(task, description=stage, completed=stages.index(stage))
            if not live:
                errors.print(f"[{stages.index(stage) + 1}/{len(stages)}] {stage}")

        yield advance


def show_progress(text: str) -> None:
    """Says how far a long stage has got. On a terminal, the line appears above the bar."""
    errors.print(f"  {text}", style="dim")
