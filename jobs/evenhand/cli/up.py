"""`evenhand up`: Airflow and MLflow on this machine."""

import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from evenhand.airflow.pipeline_files import (
    checks_log_age,
    last_day_of_stale_log,
    read_pipeline_files,
    stale_log_notice,
)
from evenhand.cli.common import output, stderr
from evenhand.errors import InputError
from evenhand.home import evenhand_home
from evenhand.publish.safe_text import redact
from evenhand.spark.installation import check_installation


def up(
    folder: Annotated[
        Path | None,
        typer.Argument(help="Where the pipeline files are: conf if it exists, or else here."),
    ] = None,
    airflow_port: Annotated[
        int, typer.Option(min=1, max=65_535, help="The port of Airflow, on 127.0.0.1.")
    ] = 8080,
    mlflow_port: Annotated[
        int, typer.Option(min=1, max=65_535, help="The port of MLflow, on 127.0.0.1.")
    ] = 5000,
    tasks: Annotated[
        int,
        typer.Option(min=1, max=64, help="How many tasks run at once, each with its own Spark."),
    ] = 2,
) -> None:
    """Start Airflow and MLflow on this machine, until Ctrl-C.

    Each pipeline file in the folder gets its DAGs, and edits are picked up while it runs. Both
    servers keep their databases in EVENHAND_HOME, and share one login. If MLFLOW_TRACKING_URI names
    a server, runs go there and no MLflow is started.
    """
    folder = folder or Path("conf" if Path("conf").is_dir() else ".")
    notices = _check_pipelines(folder)
    check_installation()
    from evenhand.airflow.local import LocalPlatform

    platform = LocalPlatform(folder, airflow_port, mlflow_port, tasks)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)
    stderr.print("Starting Airflow and MLflow…")
    with suppress(KeyboardInterrupt), platform.running() as processes:
        output.print(
            f"Airflow  {platform.airflow_url}\n"
            f"         Log in as admin, with the password in {platform.password_file}\n"
            f"MLflow   {_about_mlflow(platform.mlflow_url, platform.serves_mlflow)}\n"
            f"Logs     {processes.logs}"
        )
        for notice in notices:
            output.print(notice, style="yellow")
        output.print("Nightly DAGs start paused: switch one on to run it. Ctrl-C stops everything.")
        while True:
            processes.check()
            time.sleep(1)
    stderr.print("Stopped.")


def _about_mlflow(url: str, is_started_here: bool) -> str:
    if not url:
        return "Runs are logged. For its pages, run `pip install '.[ui]'` in Evenhand's folder."
    login = "Log in the same way. " if is_started_here else ""
    return f"{redact(url)}\n         {login}Choose Model training, top left, to see the runs"


def _check_pipelines(folder: Path) -> list[str]:
    """Checks the folder, and returns what its owner should know before switching the DAGs on."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; name the one that holds the pipeline files.")
    home = str(evenhand_home())
    files = list(read_pipeline_files(folder, home))
    if not files:
        raise InputError(f"{folder} has no pipeline file; `evenhand init LOG` writes one.")
    notices = []
    for file in files:
        pipeline = file.pipeline
        if file.problem:
            notices.append(f"{pipeline.name}'s runs will fail until this is fixed: {file.problem}")
        elif pipeline.schedule.cron and checks_log_age(pipeline):
            notices.append(stale_log_notice(pipeline, last_day_of_stale_log(pipeline, home)))
    return list(dict.fromkeys(notices))
