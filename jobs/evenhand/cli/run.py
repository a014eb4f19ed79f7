"""`evenhand run`, `compare` and `demo`: the commands that run a pipeline's stages on Spark."""

import json
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

from evenhand import limits
from evenhand.cli.common import (
    ConfigArgument,
    ReasonOption,
    SetOption,
    check_writable,
    explain_unexpected,
    output,
    parse_date,
    print_notes,
    shell_user,
    stderr,
)
from evenhand.config.load import load_pipeline
from evenhand.errors import EvenhandError, GateError, InputError
from evenhand.pipeline.stage_names import COMPARISON_STEPS, STAGES

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from evenhand.pipeline.results import RunSummary
    from evenhand.pipeline.run import Run

START_SPARK = "start Spark"

DateOption = Annotated[
    str | None,
    typer.Option(
        "--date",
        metavar="YYYY-MM-DD",
        help="Read the events up to the end of this day. By default it is the day of the newest "
        "event, or yesterday if that is today.",
    ),
]


def run_command(
    config: ConfigArgument,
    date: DateOption = None,
    overrides: SetOption = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print one JSON object, with the keys date, published, exposure, base_exposure, "
            "counts, metrics, shelves, seconds, warnings and details.",
        ),
    ] = False,
    publish: Annotated[
        bool | None,
        typer.Option(
            help="Whether the lists may go live. By default they may, unless `--set` or a copy of "
            "the pipeline file changes a setting that shapes them. The run is then a trial.",
            show_default=False,
        ),
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Publish, and waive the gate's comparisons with earlier versions, its floors and "
            "its ceilings. Lists that break a rule still do not go live.",
        ),
    ] = False,
    take_over: Annotated[
        bool,
        typer.Option(
            "--take-over",
            help="Publish, and take MLflow's alias `champion` and the delivery target from the "
            "home that owns them. That home's runs are refused from then on.",
        ),
    ] = False,
    reason: ReasonOption = None,
) -> None:
    """Run one night: ingest, train, re-rank, evaluate and publish.

    The run ends in a version, which holds the lists and a report. The version goes live if the gate
    passes it and the run is no trial. If the gate refuses it, the earlier lists stay live and the
    exit status is 3. After a failure or Ctrl-C it is safe to run again.
    """
    if publish is False and (force or take_over):
        option = "--force" if force else "--take-over"
        raise InputError(f"{option} publishes the lists, so it cannot go with --no-publish.")
    pipeline, requested_date = load_pipeline(config, overrides or []), parse_date(date)
    from evenhand.pipeline.run import Run, new_run_id
    from evenhand.publish.versions import clean_reason

    run = Run(
        # A grid for `evenhand compare` would make a night prepare folds that it never reads.
        pipeline.model_copy(update={"compare": None}),
        new_run_id(),
        requested_date,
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
        summary, refusal = _run_night(run)
    except EvenhandError:
        print_notes(_target_warnings(run))
        raise
    from evenhand.pipeline.printing import print_summary, summary_json
    from evenhand.pipeline.results import GateResult, PublishResult

    result = summary.find(PublishResult)
    if not (result and result.published):
        summary.warnings += _target_warnings(run)
    if as_json:
        print(json.dumps(summary_json(summary, refusal), indent=2))
    elif summary.find(GateResult):
        print_summary(summary, pipeline, config, output, stderr)
    else:
        print_notes(summary.warnings)
    if refusal:
        raise refusal


def compare(
    config: ConfigArgument,
    date: DateOption = None,
    overrides: SetOption = None,
    cutoffs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=limits.MAX_CUTOFFS,
            help="Backtest: test on the last N held-out periods, and pool the results.",
        ),
    ] = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print every setting that was tried, as JSON. `picked`, `recommended` and `own` "
            "mark the picks, the best of them, and the pipeline file's own recipe.",
        ),
    ] = False,
) -> None:
    """Try a grid of models and re-rankers on held-out events. Nothing is published.

    The grid is the pipeline file's section `compare`. Without one, the file's model is tried with
    each built-in re-ranker at many strengths. Settings are picked on validation events and reported
    on test events. The command prints the lines that select its pick, writes a report, and logs
    every setting to MLflow.
    """
    pipeline, requested_date = load_pipeline(config, overrides or []), parse_date(date)
    from evenhand.pipeline.comparison.running import compare as compare_recipes
    from evenhand.pipeline.comparison.running import for_comparison
    from evenhand.pipeline.printing import comparison_json, print_comparison
    from evenhand.pipeline.run import Run, new_run_id

    run = Run(
        for_comparison(pipeline, cutoffs),
        new_run_id(),
        requested_date,
        publish=False,
        overrides=tuple(overrides or ()),
    )
    with _running_on_spark(run, COMPARISON_STEPS) as (spark, on_start):
        comparison = compare_recipes(spark, run, on_start)
    if as_json:
        print(json.dumps(comparison_json(comparison), indent=2))
    else:
        print_comparison(comparison, output, stderr)


def demo(
    places: Annotated[
        bool, typer.Option("--places", help="Use check-ins at places, and not a shop's orders.")
    ] = False,
) -> None:
    """Make a synthetic log, and run a whole night on it.

    The log and its pipeline file are written under `_samples` in the home, and are the same every
    time. The other commands work on that pipeline file too.
    """
    from evenhand.dataset.synthetic import write_checkins, write_shop
    from evenhand.home import local_home, pipeline_folder
    from evenhand.publish.versions import VersionStore

    # No pipeline's name starts with an underscore, so this folder is never a pipeline's.
    folder = local_home() / "_samples" / ("places" if places else "shop")
    check_writable(folder)
    config = write_checkins(folder) if places else write_shop(folder)
    # With its date named, a second demo is not taken for a feed that has stopped.
    live = VersionStore(pipeline_folder(load_pipeline(config).name)).live()
    run_command(config, date=str(live.date) if live else None)


def _run_night(run: "Run") -> tuple["RunSummary", GateError | None]:
    """Returns the night's summary, and the gate's refusal if there was one."""
    with _running_on_spark(run, STAGES) as (spark, on_start):
        # Imported by now, while Spark started.
        from evenhand.pipeline.night import run_night

        try:
            return run_night(spark, run, STAGES, on_start, _print_progress), None
        except GateError as refusal:
            summary = run.summary()
            run.work.delete()
            return summary, refusal


@contextmanager
def _running_on_spark(
    run: "Run", steps: Sequence[str]
) -> Iterator[tuple["SparkSession", Callable[[str], None]]]:
    """Starts Spark, shows progress, names the step that fails, and cleans up after the run.

    It yields the session, and the function to call as each of the `steps` starts. On a terminal the
    progress is a bar, and anywhere else a line for each step.
    """
    from evenhand.home import local_home

    _check_paths(run)
    check_writable(local_home() / run.pipeline.name)
    # After the checks, so that a mistyped path does not wait for PySpark to be imported.
    from evenhand.pipeline import session
    from evenhand.pipeline.attempts import discard_work

    steps, current = [START_SPARK, *steps], START_SPARK
    columns = (SpinnerColumn(), "{task.description:<12}", BarColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal)
    task = bar.add_task("", total=len(steps))

    def on_start(step: str) -> None:
        nonlocal current
        current = step
        bar.update(task, description=step, completed=steps.index(step))
        if not stderr.is_terminal:
            stderr.print(f"[{steps.index(step) + 1}/{len(steps)}] {step}")

    # Standard output is for the result alone, whatever a library may print.
    with redirect_stdout(sys.stderr), bar:
        try:
            on_start(START_SPARK)
            with _interruption_delayed():
                spark = session.start_spark_for(run)
            yield spark, on_start
        except KeyboardInterrupt:
            raise EvenhandError(f"Interrupted at `{current}`; it is safe to run again.") from None
        except Exception as error:
            logs = filter(Path.exists, [session.spark_log(run)])
            raise explain_unexpected(error, f"The stage `{current}`", *logs) from None
        finally:
            discard_work(run)


def _check_paths(run: "Run") -> None:
    """Raises for a mistyped path, which ingest would find only once Spark has started."""
    from evenhand.ingest.readers.files import list_files

    source = run.pipeline.source
    # After the first run, a log may be empty because all its files were rotated away.
    if not (source.is_table or run.root.exists() or list_files(source.address).stamps):
        raise InputError(f"There is no file at {source.address} (source.path).")
    for section, origin in {"items": run.pipeline.items, "users": run.pipeline.users}.items():
        if origin and not (origin.is_table or list_files(origin.address).stamps):
            raise InputError(f"There is no file at {origin.address} ({section}.path).")


@contextmanager
def _interruption_delayed() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends: a JVM that is abandoned while it starts never exits.

    This also removes PySpark's handler, whose call to the JVM garbles the call that it interrupts.
    """
    pressed = []
    usual_handler = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual_handler)
        if pressed:
            raise KeyboardInterrupt


def _print_progress(text: str) -> None:
    """Says how far a long stage has got. On a terminal, the line appears above the bar."""
    stderr.print(f"  {text}", style="dim")


def _target_warnings(run: "Run") -> list[str]:
    """Warns if the delivery target lacks the live lists, for a run that has delivered nothing."""
    if run.pipeline.delivery is None:
        return []
    from evenhand.publish.sync import target_warning

    return list(filter(None, [target_warning(run.pipeline)]))
