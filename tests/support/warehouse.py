"""The same rows in a file, in Delta, in Iceberg and in PostgreSQL."""

import datetime as dt
import uuid

import pandas as pd

from evenhand.config.pipeline import Pipeline
from evenhand.pipeline.night import run_stage
from evenhand.pipeline.run import Run, new_run_id
from evenhand.pipeline.run_input import source_of
from evenhand.pipeline.stages.ingest import ingest

SCHEMA = "user string, item string, time timestamp, kind string"


class Warehouse:
    def __init__(self, spark, folder, database):
        self.spark, self.folder, self.database = spark, folder, database
        # Spark keeps a catalogue for the session, so each test has one of its own.
        self.lake = f"lake_{uuid.uuid4().hex[:8]}"
        prefix = f"spark.sql.catalog.{self.lake}"
        spark.conf.set(prefix, "org.apache.iceberg.spark.SparkCatalog")
        spark.conf.set(f"{prefix}.type", "hadoop")
        spark.conf.set(f"{prefix}.warehouse", str(folder / "lake"))

    def append(self, kind, rows, name="events", schema=SCHEMA):
        """Makes the table if it is missing, and returns the settings that name it."""
        frame = self.spark.createDataFrame(rows, schema).coalesce(1)
        path = str(self.folder / kind / name)
        if kind == "iceberg":
            table = f"{self.lake}.shop.{name}"
            writer = frame.writeTo(table)
            writer.append() if self.spark.catalog.tableExists(table) else writer.create()
            return {"table": table}
        if kind == "jdbc":
            # Spark 3.5 would make a column without a zone, and write the JVM's clock to it.
            types = {"string": "text", "timestamp": "timestamptz"}
            columns = ", ".join(
                f'"{column}" {types.get(type_, type_)}' for column, type_ in frame.dtypes
            )
            self.database.query(f"CREATE TABLE IF NOT EXISTS {name} ({columns})")
            url = f"jdbc:postgresql://127.0.0.1:{self.database.port}/postgres"
            login = {"user": "shop", "password": self.database.password}
            frame.write.jdbc(url, name, "append", login | {"driver": "org.postgresql.Driver"})
            return {"format": "jdbc", "table": f"public.{name}"}
        frame.write.format(kind).mode("append").save(path)
        return {"format": kind, "path": path}

    def delete(self, kind, condition, name="events"):
        if kind == "jdbc":
            return self.database.query(f"DELETE FROM {name} WHERE {condition}")
        by_path = f"delta.`{self.folder / 'delta' / name}`"
        table = by_path if kind == "delta" else f"{self.lake}.shop.{name}"
        return self.spark.sql(f"DELETE FROM {table} WHERE {condition}")

    def ingest(self, source, date=None, **settings):
        pipeline = Pipeline.model_validate({"name": "shop", "source": source, **settings})
        run = Run(pipeline, new_run_id(), date and dt.date.fromisoformat(date))
        run_stage(self.spark, run, ingest)
        return run

    def events(self, run):
        rows = source_of(run).events(self.spark).selectExpr("user", "item", "unix_micros(time)")
        return sorted(map(tuple, rows.collect()))


def at(day, hour=12):
    return dt.datetime(2024, 1, day, hour, tzinfo=dt.UTC)


def days_of(*days, rows=40, kind="buy"):
    return [(f"u{n}", f"i{n % 7}", at(day), kind) for day in days for n in range(rows)]


def rows_of(log: pd.DataFrame):
    times = pd.to_datetime(log["time"], utc=True)
    kinds = ["view" if number % 9 == 0 else "buy" for number in range(len(log))]
    return list(
        zip(log["user"], log["item"], map(pd.Timestamp.to_pydatetime, times), kinds, strict=True)
    )
