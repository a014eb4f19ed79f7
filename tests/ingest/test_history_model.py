"""Whatever happens to the files, the stored events are those that docs/history.md promises."""

import datetime as dt
import gzip
import os
import shutil
import statistics
import tempfile
from collections import namedtuple
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.ingest.support import HEADER, ingested, utc, write

START = utc("2024-01-01")
Event = namedtuple("Event", "user hour")
NAMES = st.sampled_from(["events.csv", "other.csv", "2024-01-01.csv"])
STEPS = st.lists(st.sampled_from([0, 1, 5, 24]), min_size=1, max_size=4)


def fate(name, old, new):
    """The documented rules, for a file that no longer holds all of `old`."""
    same_start = len(new) - 1 if len(new) > 1 else len(new)
    if len(new) < len(old) and old[:same_start] == new[:same_start]:
        return "damaged"
    before, after = ([event.hour for event in events] for events in (old, new))
    users = {event.user for event in new}
    is_same_day = (
        name.startswith("2024")
        and abs(statistics.median(before) - statistics.median(after)) < 12
        and (min(after) <= max(before) or sum(e.user in users for e in old) * 2 > len(old))
    )
    is_edit = (
        min(after) == min(before)
        and sum(event in new for event in old) * 2 > len(old)
        and {hour // 24 for hour in before} <= {hour // 24 for hour in after}
        and (max(after) <= max(before) or sum(h <= max(before) for h in after) >= len(old))
    )
    return "corrected" if is_same_day or is_edit else "rotated"


class LogFiles(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.home = os.environ["EVENHAND_HOME"]
        os.environ["EVENHAND_HOME"] = str(self.folder / "home")
        self.logs = write(self.folder / "logs/first.csv", HEADER, f"first,A,{START}").parent
        self.users = self.hour = 0
        # By name: the files, the files at the last ingest, and rows kept from gone or cut files.
        self.files, self.seen, self.waiting = {}, {}, {}
        self.packed, self.rotated = set(), set()

    def teardown(self):
        os.environ["EVENHAND_HOME"] = self.home
        shutil.rmtree(self.folder)

    def events(self, steps):
        found = []
        for step in steps:
            self.users, self.hour = self.users + 1, self.hour + step
            found.append(Event(f"u{self.users}", self.hour))
        return found

    @initialize(name=NAMES, steps=STEPS)
    def start(self, name, steps):
        self.append(name, steps + steps)
        self.ingest()

    @rule(name=NAMES, steps=STEPS)
    def append(self, name, steps):
        self.files[name] = self.files.get(name, []) + self.events(steps)

    @rule(name=NAMES, steps=STEPS, staying=st.integers(0, 6))
    def rotate(self, name, steps, staying):
        """With `staying` rows, it is a moving window."""
        self.files[name] = self.files.get(name, [])[::-1][:staying][::-1] + self.events(steps)

    @rule(name=NAMES)
    def compress(self, name):
        self.packed.add(name)

    @rule(name=NAMES, position=st.integers(0, 9), how=st.sampled_from(["drop", "user", "time"]))
    def correct(self, name, position, how):
        if events := list(self.files.get(name, [])):
            at = position % len(events)
            user, hour = events[at]
            self.users += 1
            mended = {"user": [Event(f"u{self.users}", hour)], "time": [Event(user, hour + 5)]}
            events[at : at + 1] = mended.get(how, [])
            self.files[name] = events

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

    @rule()
    def ingest(self):
        self.save()
        self.apply_the_rules()
        found = ingested(self.logs)
        stored = {
            Event(user, (time - START) // dt.timedelta(hours=1))
            for user, time in found.column("user", "time")
        }
        found.run.work.delete()
        held = [*self.files.values(), *(rows for _, rows in self.waiting.values()), self.rotated]
        assert stored == {Event("first", 0)}.union(*held)

    def save(self):
        for file in self.logs.glob("[!f]*"):
            file.unlink()
        for name, events in self.files.items():
            rows = (f"{user},A,{START + dt.timedelta(hours=hour)}" for user, hour in events)
            file = write(self.logs / name, HEADER, *rows)
            if name in self.packed:
                file.with_suffix(".csv.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))
                file.unlink()

    def apply_the_rules(self):
        everywhere = {event for events in self.files.values() for event in events}
        for name in {*self.seen, *self.waiting}:
            seen, new = self.seen.get(name), self.files.get(name)
            if new == seen:
                continue
            why, waiting = self.waiting.pop(name, (None, []))
            old = (seen or []) + waiting
            if lost := [event for event in old if event not in everywhere]:
                has_grown = seen is not None and (new or [])[: len(seen)] == seen
                why = "gone" if new is None else "rotated" if has_grown else fate(name, old, new)
                if why == "rotated":
                    self.rotated |= set(lost)
                elif why != "corrected":
                    self.waiting[name] = why, lost
        self.seen = dict(self.files)


TestLogFiles = LogFiles.TestCase
TestLogFiles.settings = settings(max_examples=25, stateful_step_count=25)
