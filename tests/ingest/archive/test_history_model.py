"""Whatever happens to the files and whatever is tried, runs read what the docs promise."""

import datetime as dt
import gzip
import os
import shutil
import tempfile
from collections import namedtuple
from pathlib import Path
from unittest import mock

import pyarrow.compute as pc
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from evenhand.ingest.archive import conversion
from tests.ingest.support import HEADER, drop, ingested, restore, utc, write

START = utc("2024-01-01")
Row = namedtuple("Row", "user item hour")
Settings = namedtuple("Settings", "unwanted_item changed_files missing_files")
FIRST = Row("first", "A", 0)


class Rules:
    """The documented rules. `files` is always the rows of each file, by its name."""

    def __init__(self):
        # The files at the last night, and for each row that has left its file, the name and state.
        self.files, self.earlier = {}, {}

    def earlier_rows(self, files, settings):
        held = {row for rows in files.values() for row in rows}
        left = {
            row: (name, "gone") for name, rows in self.files.items() for row in set(rows) - held
        }
        for row, (name, state) in (self.earlier | left).items():
            if state not in ("dropped", "restored"):
                if name not in files and settings.missing_files == "drop":
                    state = "dropped"
                elif name in files or state != "gone":
                    state = "replaced" if settings.changed_files == "replace" else "overwritten"
            yield row, (name, state)

    def events(self, files, settings):
        """What any run reads. A trial does no more than this."""
        earlier = self.earlier_rows(files, settings)
        kept = [row for row, (_, state) in earlier if state not in ("dropped", "replaced")]
        rows = [FIRST, *kept, *(row for rows in files.values() for row in rows)]
        return sorted(row for row in rows if row.item != settings.unwanted_item)

    def night(self, files, settings):
        self.earlier, self.files = dict(self.earlier_rows(files, settings)), dict(files)

    def command(self, name, states, new_state):
        """Moves that file's earlier rows in those states to another. Returns whether it had any."""
        rows = [
            row for row, (its, state) in self.earlier.items() if its == name and state in states
        ]
        self.earlier |= dict.fromkeys(rows, (name, new_state))
        return bool(rows)


NAMES = st.sampled_from(["events.csv", "other.csv", "2024-01-01.csv"])
STEPS = st.lists(st.sampled_from([0, 1, 5, 24]), min_size=1, max_size=4)
SETTINGS = st.builds(
    Settings,
    st.sampled_from([None, "B", "C"]),
    st.sampled_from(["auto", "auto", "keep", "replace"]),
    st.sampled_from(["keep", "keep", "drop"]),
)
DEFAULTS = Settings(None, "auto", "keep")


class Nights(RuleBasedStateMachine):
    def __init__(self, spark=None):
        super().__init__()
        self.spark, self.folder = spark, Path(tempfile.mkdtemp())
        self.home = os.environ["EVENHAND_HOME"]
        os.environ["EVENHAND_HOME"] = str(self.folder / "home")
        self.logs = write(self.folder / "logs/first.csv", HEADER, f"first,A,{START}").parent
        self.users = self.hour = 0
        self.files, self.packed, self.rules, self.saved = {}, set(), Rules(), None

    def teardown(self):
        os.environ["EVENHAND_HOME"] = self.home
        shutil.rmtree(self.folder)

    def new_rows(self, steps):
        rows = []
        for step in steps:
            self.users, self.hour = self.users + 1, self.hour + step
            rows.append(Row(f"u{self.users}", "ABC"[self.hour // 24 % 3], self.hour))
        return rows

    @initialize(name=NAMES, steps=STEPS)
    def start(self, name, steps):
        self.append(name, steps + steps)
        self.night(DEFAULTS)

    @rule(name=NAMES, steps=STEPS)
    def append(self, name, steps):
        self.files[name] = self.files.get(name, []) + self.new_rows(steps)

    @rule(name=NAMES, steps=STEPS, staying=st.integers(0, 6))
    def rotate(self, name, steps, staying):
        """With `staying` rows, it is a moving window."""
        self.files[name] = self.files.get(name, [])[::-1][:staying][::-1] + self.new_rows(steps)

    @rule(name=NAMES)
    def compress(self, name):
        self.packed.add(name)

    @rule(name=NAMES, position=st.integers(0, 9), is_removed=st.booleans())
    def correct(self, name, position, is_removed):
        if rows := list(self.files.get(name, [])):
            at, self.users = position % len(rows), self.users + 1
            rows[at : at + 1] = [] if is_removed else [rows[at]._replace(user=f"u{self.users}")]
            self.files[name] = rows

    @rule(name=NAMES, length=st.integers(0, 4))
    def truncate(self, name, length):
        if name in self.files:
            self.files[name] = self.files[name][:length]

    @rule(name=NAMES, to=NAMES)
    def rename(self, name, to):
        if name in self.files:
            self.files[to] = self.files.pop(name)

    @rule(name=NAMES)
    def delete(self, name):
        self.files.pop(name, None)

    @rule(settings=SETTINGS)
    def night(self, settings):
        self.pipeline = self.check(settings, publish=True)
        self.rules.night(self.files, settings)

    @rule(settings=SETTINGS)
    def trial(self, settings):
        self.check(settings, publish=False)

    @rule(path=st.sampled_from(["logs/first.csv", "logs/*.csv", "logs"]), settings=SETTINGS)
    def trial_that_reads_the_log_otherwise(self, path, settings):
        source = settings._asdict() | {"columns": {"user": "item", "item": "user"}}
        del source["unwanted_item"]
        self.save()
        ingested(self.folder / path, source, publish=False).run.work.delete()

    @rule(name=NAMES)
    def drop(self, name):
        self.night(DEFAULTS)
        if self.rules.command(name, ("gone", "overwritten", "restored"), "dropped"):
            drop(self.pipeline, f"{name}*")

    @rule(name=NAMES)
    def restore(self, name):
        if self.rules.command(name, ("dropped", "replaced"), "restored"):
            restore(self.pipeline, f"{name}*")

    def check(self, settings, publish):
        self.save()
        source = settings._asdict()
        if unwanted := source.pop("unwanted_item"):
            source["filter"] = f"item != '{unwanted}'"
        write_part = conversion.write_part
        write_part = write_part if self.spark else without_item(unwanted, write_part)
        # With Spark, the job's tasks run in other processes, which this does not reach.
        with mock.patch.object(conversion, "write_part", write_part):
            result = ingested(
                self.logs, source, spark=self.spark, publish=publish, validation={"accept": ["*"]}
            )
        stored = [
            Row(user, item, (time - START) // dt.timedelta(hours=1))
            for user, item, time in result.column("user", "item", "time")
        ]
        result.run.work.delete()
        assert sorted(stored) == self.rules.events(self.files, settings)
        assert result.note.counts["events"] == len(stored)
        return result.run.pipeline

    def save(self):
        if self.saved == (self.files, self.packed):
            return
        self.saved = dict(self.files), set(self.packed)
        for file in self.logs.glob("[!f]*"):
            file.unlink()
        for name, rows in self.files.items():
            lines = (f"{user},{item},{START + dt.timedelta(hours=n)}" for user, item, n in rows)
            file = write(self.logs / name, HEADER, *lines)
            if name in self.packed:
                file.with_suffix(".csv.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))
                file.unlink()


def without_item(unwanted, write_part):
    """Stands in for Spark in applying the filter, so that thousands of steps take seconds."""

    def filtered(block):
        position = block.schema.get_field_index("filtered")
        return block.set_column(position, "filtered", pc.equal(block["item"], unwanted or ""))

    return lambda name, blocks, *rest: write_part(name, map(filtered, blocks), *rest)


def test_runs_read_what_the_rules_say():
    run_state_machine_as_test(Nights, settings=settings(max_examples=30, stateful_step_count=25))


def test_they_do_so_where_spark_applies_the_filter(spark):
    few = settings(max_examples=2, stateful_step_count=12)
    run_state_machine_as_test(lambda: Nights(spark), settings=few)
