"""Run with release 0.2's code, in a project's folder: ingests files that then change in every way.

Each user is named for what becomes of their row.
"""

import datetime as dt
import json
import sys
from pathlib import Path

from evenhand.logs.ingesting.history import restore
from evenhand.runs.run import Run, new_run_id
from evenhand.spark.workers import Workers
from evenhand.stages.ingest import ingest_with

import evenhand
from evenhand.config.load import load_pipeline


def write(name, day, *users):
    rows = (f"{user},A,2024-01-{day:02} 10:00\n" for user in users)
    Path("logs", name).write_text("".join(["user,item,time\n", *rows]))


def night(*overrides):
    run = Run(load_pipeline(Path("shop.yaml"), overrides), new_run_id())
    ingest_with(Workers(None), run, dt.datetime(2025, 6, 15, tzinfo=dt.UTC))
    run.work.delete()
    return run.pipeline


write("2024-01-01.csv", 1, "dropped")
write("2024-01-02.csv", 2, "gone")
write("2024-01-03.csv", 3, "guessed")
write("2024-01-04.csv", 4, "restored")
write("2024-01-05.csv", 5, *(f"present{n}" for n in range(20)), "rejected,cell", "cut")
write("events.csv", 6, "rotated")
night()
Path("logs/2024-01-01.csv").unlink()
night("source.missing_files=drop")
Path("logs/2024-01-02.csv").unlink()
write("2024-01-03.csv", 3, "present20")
write("2024-01-04.csv", 4, "present21")
write("2024-01-05.csv", 5, *(f"present{n}" for n in range(20)), "rejected,cell")
write("events.csv", 7, "present22")
restore(night(), ["2024-01-04.csv"])
Path(sys.argv[1]).write_text(json.dumps({"code": evenhand.__file__}))
