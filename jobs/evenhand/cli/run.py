"""`evenhand run`: every stage in one Spark session.

`evenhand demo`: the whole pipeline on a synthetic log.
"""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evenhand.cli.common import (
    ConfigArgument,
    DateOption,
    ReasonOption,
    SetOption,
    check_writable,
    errors,
    explain_unexpected,
    output,
    parse_date,
    print_notes,
    shell_user,
    show_progress,
    stage_progress,
)
from evenhand.config.load import load_pipeline
from evenhand.errors import EvenhandError, GateError, InputError
from evenhand.pipeline.tasks import STAGES

if TYPE_CHECKING:
    from evenhand.pipeline.results import RunSummary
    from evenhand.pipeline.run import Run


def run(
    config: ConfigArgument,
    date: DateOption = None,
    overrides: SetOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    publish: Annotated[
        bool | None,
        typer.Option(
            help="Whether the lists may go live. Unsaid, they do unless --set makes them an "
            "experiment.",
            show_default=False,
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Publish, and waive the gate's comparisons.")
    ] = False,
    take_over: Annotated[
        bool,
        typer.Option(
            "--take-over", help="Publish, and take champion and the table from another home."
        ),
    ] = False,
    reason: ReasonOption = None,
) -> None:
    """Ingest, train, re-rank, evaluate and publish."""
    pipeline, day = load_pipeline(config, overrides or []), parse_date(date)
    from evenhand.home import local_home
    from evenhand.pipeline.run import Run, new_run_id
    from evenhand.publish.versions import clean_reason

    job = Run(
        # A grid for `evenhand compare` would make a night prepare folds that it never reads.
        pipeline.model_copy(update={"compare": None}),
        new_run_id(),
        day,
        publish=publish is not False,
        force=force,
        overrides=tuple(overrides or ()),
        file=config.absolute(),
        detect_trial=publish is None and not (force or take_over),
        take_over=take_over,
        by=shell_user(),
        reason=clean_reason(reason),
    )
    try:
        _check_paths(job)
        check_writable(local_home() / pipeline.name)
        summary, refusal = _execute(job)
    except EvenhandError:
        print_notes(_target_warnings(job))
        raise
    from evenhand.pipeline.printing import print_summary
    from evenhand.pipeline.results import GateResult

    if not summary.details.get("published"):
        summary.warnings += _target_warnings(job)
    if as_json:
        print(json.dumps(_as_json(summary, refusal), indent=2))
    elif summary.find(GateResult):
        print_summary(summary, pipeline, config, output, errors)
    else:
        print_notes(summary.warnings)
    if refusal:
        raise refusal


def _target_warnings(job: "Run") -> list[str]:
    """A run that has delivered nothing still checks that the target holds the live lists."""
    if job.pipeline.delivery is None:
        return []
    from evenhand.publish.live import target_warning

    return list(filter(None, [target_warning(job.pipeline)]))


def _check_paths(job: "Run") -> None:
    """Raises for a mistyped path, which ingest would find only once Spark has started."""
    from evenhand.ingest.readers.files import list_files

    source, items = job.pipeline.source, job.pipeline.items
    # After the first run, a log may be empty because all its files were rotated away.
    if not (source.is_table or job.root.exists() or list_files(source.address).stamps):
        raise InputError(f"There is no file at {source.address} (source.path).")
    if items and not (items.is_table or list_files(items.address).stamps):
        raise InputError(f"There is no file at {items.address} (items.path).")


def _execute(job: "Run") -> tuple["RunSummary", GateError | None]:
    from evenhand.pipeline.attempts import discard_work
    from evenhand.pipeline.night import run_night
    from evenhand.pipeline.session import spark_log, start_spark_for
    from evenhand.spark.session import warmed_up

    begun = ["start Spark"]
    # Standard output is for the result alone, whatever a library may print.
    with redirect_stdout(sys.stderr), stage_progress([*begun, *STAGES]) as advance:

        def begin(stage: str) -> None:
            begun.append(stage)
            advance(stage)

        advance(begun[0])
        try:
            with _interruption_delayed():
                spark = warmed_up(lambda: start_spark_for(job), STAGES)
            return run_night(spark, job, on_start=begin, on_progress=show_progress), None
        except GateError as refusal:
            from evenhand.pipeline.stages.publish import tidy

            summary = job.summary()
            tidy(job)
            return summary, refusal
        except EvenhandError:
            raise
        except KeyboardInterrupt:
            raise EvenhandError(f"Interrupted at `{begun[-1]}`; it is safe to run again.") from None
        except Exception as error:
            logs = filter(Path.exists, [spark_log(job)])
            raise explain_unexpected(error, f"The stage `{begun[-1]}`", *logs) from None
        finally:
            discard_work(job)


@contextmanager
def _interruption_delayed() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends: a JVM abandoned while it starts never exits.

    This also removes PySpark's handler, whose call to the JVM garbles the one that it interrupts.
    """
    pressed = []
    usual = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if pressed:
            raise KeyboardInterrupt


def _as_json(summary: "RunSummary", refusal: GateError | None) -> dict[str, object]:
    details = summary.details | ({"state": "refused", "verdict": str(refusal)} if refusal else {})
    return {
        "date": details["date"],
        "published": details.get("published", False),
        "exposure": summary.exposure,
        "base_exposure": summary.base_exposure,
        "counts": summary.counts,
        "metrics": {"base": {}, "final": {}} | summary.metrics,
        "shelves": {name: figures.model_dump() for name, figures in summary.shelves.items()},
        "seconds": {stage: round(seconds, 3) for stage, seconds in summary.seconds.items()},
        "warnings": summary.warnings,
        "details": details,
    }


def demo(
    places: Annotated[bool, typer.Option("--places", help="Use check-ins, not a shop.")] = False,
) -> None:
    """Make a seeded synthetic log and run the whole pipeline on it."""
    from evenhand.dataset.synthetic import write_checkins, write_shop
    from evenhand.home import local_home, pipeline_folder
    from evenhand.publish.versions import VersionStore

    # No pipeline's name starts with an underscore, so this folder is never a pipeline's.
    folder = local_home() / "_samples" / ("places" if places else "shop")
    check_writable(folder)
    config = write_checkins(folder) if places else write_shop(folder)
    # With its date named, a second demo is not taken for a feed that has stopped.
    live = VersionStore(pipeline_folder(load_pipeline(config).name)).live()
    run(config, date=str(live.date) if live else None)
