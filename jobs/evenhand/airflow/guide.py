"""What a DAG's page, `evenhand up` and a stopped run tell people to do."""

import datetime as dt

from evenhand.airflow.files import can_go_silent
from evenhand.config.pipeline import Pipeline


def how_to_run(day: dt.date) -> str:
    """Says how to run a day. Noon in almost any browser's zone is on that day in the pipeline's."""
    return f"trigger the DAG with the logical date {day} 12:00"


def stale_log_notice(pipeline: Pipeline, newest: dt.date | None) -> str:
    """Warns that an old log stops each night. `newest` is the pipeline's `stale_day`."""
    if newest is None:
        return (
            f"If the log ends over {pipeline.gate.max_silent_days} days ago, a night stops at "
            "ingest and names the date to trigger."
        )
    return (
        f"The newest run of {pipeline.name} is for {newest}. If its log ends there, each night "
        f"will stop at ingest: to run that day, {how_to_run(newest)}."
    )


def nightly_page(pipeline: Pipeline, newest: dt.date | None) -> str:
    dag = f"evenhand_{pipeline.name}"
    return f"""\
Trains, re-ranks and **publishes** the lists of `{pipeline.name}`, as its pipeline file says.

{stale_log_notice(pipeline, newest) if can_go_silent(pipeline) else ""}

| To | Use |
|---|---|
| Try another strength, budget or list length | `{dag}.trial` |
| Publish a day that the gate refused | `{dag}.force` |

{_days(pipeline)}
- **Scheduled:** the day before. Switching the DAG on runs the latest such day.
"""


def trial_page(pipeline: Pipeline) -> str:
    return f"""\
Measures `{pipeline.name}` with other settings, and **never publishes**. Each trial is a row in
MLflow. To publish what you found, put it in the pipeline file.

In a backfill, tick *Override parameters on existing runs*, or the runs fail at once.

{_days(pipeline)}
"""


def force_page(pipeline: Pipeline) -> str:
    return f"""\
Runs one day of `{pipeline.name}` as its pipeline file says, and **publishes it although the gate
objects**, or although it was rolled back. Read the refusal in the nightly run first.

Lists that are empty or break the rules are still refused. `evenhand rollback` undoes it.
"""


def _days(pipeline: Pipeline) -> str:
    return f"""\
A run reads the events up to the end of its day in {pipeline.timezone}, and is named for that day.

- **Backfill:** the dates that you pick, both included, whatever your browser's time zone.
- **Single run:** the day on which the logical date falls in {pipeline.timezone}."""
