"""Ingests small logs, without Spark unless a test brings it for a filter."""

import datetime as dt
import json
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from evenhand.config.pipeline import Pipeline
from evenhand.home import pipeline_folder
from evenhand.ingest.archive import commands
from evenhand.ingest.erased import ErasedUsers
from evenhand.pipeline.results import StageResult
from evenhand.pipeline.run import Run, new_run_id
from evenhand.pipeline.run_input import source_of
from evenhand.pipeline.stages.ingest import ingest_with
from evenhand.spark.tasks import Workers

NOW = dt.datetime(2025, 6, 15, 12, tzinfo=dt.UTC)
HEADER = "user,item,time"


def utc(text):
    return dt.datetime.fromisoformat(text).replace(tzinfo=dt.UTC)


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


@dataclass
class Ingested:
    run: Run
    note: StageResult

    @property
    def parts(self):
        folder = Path(self.run.root.address, "ingest")
        return [folder / name for name in source_of(self.run).frozen.parts]

    def column(self, *names):
        rows = [row for part in self.parts for row in pq.read_table(part).to_pylist()]
        return [row[names[0]] if len(names) == 1 else tuple(map(row.get, names)) for row in rows]

    @property
    def events(self):
        return sorted(self.column("user", "item", "time", "value"), key=repr)

    @property
    def rejected(self):
        files = sorted(Path(self.run.root.address, "ingest", "rejected").glob("*"))
        return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]

    @property
    def warnings(self):
        return " ".join(self.note.warnings)


def ingested(
    path, source=None, *, spark=None, date=None, now=NOW, run_id=None, publish=True, **settings
):
    pipeline = Pipeline(**{"name": "log"} | settings, source={"path": str(path)} | (source or {}))
    run = Run(pipeline, run_id or new_run_id(), date and dt.date.fromisoformat(date), publish)
    return Ingested(run, ingest_with(Workers(spark), run, now))


def leniently(path, source=None, **settings):
    return ingested(path, source, validation={"max_rejected": 1}, **settings)


def drop(pipeline, *names):
    return commands.drop(pipeline_folder(pipeline.name), pipeline.source, names)


def restore(pipeline, *names):
    return commands.restore(pipeline_folder(pipeline.name), pipeline.source, names)


def erase(pipeline, *user_ids):
    """Erases those users from the archive, and returns how many rows that removed."""
    root = pipeline_folder(pipeline.name)
    erased = ErasedUsers.record(root, user_ids)
    return commands.erase_from_archive(root, pipeline.source, pipeline.timezone, erased)["row"]


def write_day(folder, day, *pairs):
    rows = (f"{pair},2024-01-{day:02} 10:00" for pair in pairs)
    return write(folder / f"2024-01-{day:02}.csv", HEADER, *rows)


def users(result):
    return sorted(result.column("user"))


def day_rows(day, count=20):
    """Distinct events of that day of January 2024, in time order."""
    return [f"u{day}x{n},A,2024-01-{day:02} {n // 60:02}:{n % 60:02}" for n in range(count)]


def stored_bytes(home):
    return sum(file.stat().st_size for file in home.glob("*/ingest/*/*"))
