"""What ingesting the 305th daily file of Online Retail costs, as a multiple of the 10th.

Both nights add the same rows, so that only the number of earlier files differs. Each is timed
several times in turn, in one warm Spark session. `ROWS` as an argument also times a first ingest
of a synthetic log of that many rows.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.harness import real_data
from evenhand.config.pipeline import Pipeline
from evenhand.pipeline.run import Run, new_run_id
from evenhand.pipeline.stages.ingest import ingest
from evenhand.spark.session import start_spark
from evenhand.spark.settings import SparkSettings

REPEATS = 7
BLOCK_ROWS = 1_000_000


def timed_ingest(spark, name, **source):
    run = Run(Pipeline(name=name, source=source), new_run_id())
    started = time.perf_counter()
    note = ingest(spark, run)
    seconds = time.perf_counter() - started
    run.work.delete()
    return seconds, note


def nights(spark, files, scratch):
    def night(day):
        condition = "CustomerID is not null and Quantity > 0"
        return timed_ingest(spark, f"day{day}", path=str(scratch / str(day)), filter=condition)

    seconds = {10: [], len(files): []}
    for day in seconds:
        (scratch / str(day)).mkdir()
        for file in files[: day - 1]:
            shutil.copyfile(file, scratch / str(day) / file.name)
        night(day)
    for repeat in range(REPEATS):
        for day, taken in seconds.items():
            # Empty lines make the file new again.
            newest = files[-1].read_bytes() + b"\n" * repeat
            (scratch / str(day) / files[-1].name).write_bytes(newest)
            elapsed, note = night(day)
            assert note.details["files_read"] == 1
            taken.append(elapsed)
    early, late = (statistics.median(taken) for taken in seconds.values())
    print(f"day 10: {early:.2f} s   day {len(files)}: {late:.2f} s   ratio {late / early:.2f}")


def first_ingest(spark, rows, scratch):
    random = np.random.default_rng(0)

    def block():
        bounds = {"user": (0, 10**6), "item": (0, 10**5), "time": (16 * 10**8, 17 * 10**8)}
        return pa.table({name: random.integers(*span, BLOCK_ROWS) for name, span in bounds.items()})

    for suffix, writer in {"csv": pyarrow.csv.CSVWriter, "parquet": pq.ParquetWriter}.items():
        log = scratch / f"log.{suffix}"
        with writer(str(log), block().schema) as output:
            for _ in range(max(1, rows // BLOCK_ROWS)):
                output.write(block())
        seconds, note = timed_ingest(spark, suffix, path=str(log))
        print(f"{suffix}: {note.counts['events']:,} events in {seconds:.1f} s", flush=True)


def main():
    files = sorted((real_data() / "online-retail").glob("*.csv"))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["EVENHAND_HOME"] = str(scratch / "home")
        spark = start_spark(
            "ingest benchmark", SparkSettings(), scratch / "spark.log", short_job=True
        )
        nights(spark, files, scratch)
        if len(sys.argv) > 1:
            first_ingest(spark, int(sys.argv[1]), scratch)
        spark.stop()


if __name__ == "__main__":
    main()
