"""What a DAG's page, `evenhand up` and a stopped run tell people to do."""

import datetime as dt

from evenhand.airflow.pipeline_files import checks_log_age
from evenhand.config.pipeline import Pipeline
from evenhand.publish.safe_text import escape_markdown


def how_to_run(day: dt.date) -> str:
    """Says how to run a day. Noon in almost any browser's zone is on that day in the pipeline's."""
    return f"trigger the DAG with the logical date {day} 12:00"


def in_airflow_terms(message: str, name: str) -> str:
    """Names the pipeline's DAG where a message for the shell names the command."""
    dag = f"the DAG evenhand_{name}"
    message = message.replace("`evenhand deliver`", f"{dag}.deliver")
    return message.replace("only --force revives", f"only {dag}.force revives")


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

{stale_log_notice(pipeline, newest) if checks_log_age(pipeline) else ""}

| To | Use |
|---|---|
| See what is live | *Live lists*, in the menu on the left |
| Try another strength, budget or list length | `{dag}.trial` |
| Publish a day that the gate refused | `{dag}.force` |
| Withdraw the live lists | `{dag}.rollback` |
| Refill a delivery target that has lost them | `{dag}.deliver` |

{_days(pipeline)}
- **Scheduled:** the day before. Switching the DAG on runs the latest such day.
"""


def trial_page(pipeline: Pipeline) -> str:
    return f"""\
Measures `{pipeline.name}` with other settings, and **never publishes**. Each trial is a row in
MLflow. To publish what you found, put it in the pipeline file.

In a backfill, tick *Override parameters on existing runs*, or the runs fail at once.

{_days(pipeline)} If that is today, as
  the form suggests, it is the log's last whole day.
"""


def force_page(pipeline: Pipeline) -> str:
    return f"""\
Runs one day of `{pipeline.name}` as its pipeline file says, and **publishes it although the gate
objects**, or although it was rolled back. Read the refusal in the nightly run first.

Lists that are empty or break the rules are still refused, and so is a day long after the log's
newest event. `evenhand_{pipeline.name}.rollback` undoes it.
"""


def rollback_page(pipeline: Pipeline) -> str:
    return f"""\
**Withdraws the live lists** of `{pipeline.name}`, so that the lists before them are live again: in
the store, in MLflow and in the delivery target. It trains nothing, and updates the asset.

*Live lists*, in the menu on the left, shows what is live. Each run goes one step further back.
"""


def deliver_page(pipeline: Pipeline) -> str:
    return f"""\
Brings the delivery target and MLflow in line with the live lists of `{pipeline.name}`, and updates
the asset. It trains nothing, and does not change what is live.

Use it when a target has lost its lists, or after a rollback that failed or was made in a shell.
"""


def broken_page(problem: str) -> str:
    return f"**Every run fails until the pipeline file is mended.** {escape_markdown(problem)}"


def _days(pipeline: Pipeline) -> str:
    return f"""\
A run reads the events up to the end of its day in {pipeline.timezone}, and is named for that day.

- **Backfill:** the dates that you pick, both included, whatever your browser's time zone.
- **Single run:** the day on which the logical date falls in {pipeline.timezone}."""
