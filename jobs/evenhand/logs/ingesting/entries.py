"""What is remembered about one copy of a log file."""

import datetime as dt
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from evenhand.config.origin import Format
from evenhand.config.source import Source
from evenhand.logs.ingesting.parts import Part, Tally
from evenhand.logs.reading.files import File
from evenhand.logs.reading.table import Table
from evenhand.storage import Location

# Why a copy's rows are no longer in the log:
#   gone       the file has disappeared;
#   damaged    it was cut short, emptied or garbled;
#   rotated    it was overwritten with other events;
#   corrected  it was overwritten with a better version of the same events;
#   dropped    it is gone, and source.missing_files said to forget it;
#   restored   it was corrected or dropped, and the user asked for the rows back.
Fate = Literal["gone", "damaged", "rotated", "corrected", "dropped", "restored"]

RESTORABLE = dt.timedelta(days=30)
# Dropping is how a user gets rid of a sensitive file, so its copy must not linger.
RESTORABLE_IF_DROPPED = dt.timedelta(days=1)


class SetAside(BaseModel):
    """When a copy's events stopped counting, and how many they were."""

    at: dt.datetime
    events: int


class Entry(BaseModel):
    # Where the file was last seen, and under which `source.path`.
    path: str
    source: str
    # `stamp` (see `Listing`), `size` and `fingerprint` describe the file as it was found. Its
    # copy holds fewer rows once a user has been erased.
    stamp: str = ""
    size: int
    # The SHA-256 of its first `size` bytes.
    fingerprint: str
    copy_file: str
    # None while the file is there as it was copied.
    fate: Fate | None = None
    set_aside: SetAside | None = None
    # Its last line was half written, and is not in the copy.
    is_unfinished: bool = False
    # How many erased users the copy has been cleared of, and how many rows that removed.
    erased_users: int = 0
    erased_rows: int = 0
    # What the whole file showed of how it is written, once its copy is only an excerpt.
    format: Format | None = None
    decimal: str | None = None
    # The key of the mapping that the parts were made with.
    mapping: str | None = None
    parts: list[Part] = Field(default_factory=list)
    # What the file held before it last grew, so that the new rows can be judged by themselves.
    before_growing: Tally | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        return stored | {"fate": "rotated"} if stored.get("rotated") else stored

    def but(self, **changes: Any) -> "Entry":
        return self.model_copy(update=changes)

    def unread(self) -> "Entry":
        """This entry without its parts, which are made again from the copy when needed."""
        return self.but(mapping=None, parts=[], before_growing=None)

    def with_excerpt(self, copy_file: str, whole: Table) -> "Entry":
        """This entry with an excerpt of `whole` for its copy, to be read as `whole` was."""
        decimal = self.decimal if whole.dialect.decimal else whole.decimal
        return self.unread().but(copy_file=copy_file, format=whole.format, decimal=decimal)

    def file(self, folder: Location) -> File:
        return File(self.path, folder / self.copy_file, self.format, self.decimal)

    @property
    def label_file(self) -> str:
        return f"{self.copy_file}.json"

    @property
    def label(self) -> str:
        """What is written beside the copy, so that a lost ledger can be rebuilt."""
        derived = {"stamp", "mapping", "parts", "before_growing"}
        return self.model_dump_json(exclude=derived, exclude_defaults=True)

    def files(self) -> set[str]:
        return {self.copy_file, *(name for part in self.parts for name in part.files())}

    @property
    def total(self) -> Tally:
        return Tally.sum(part.total for part in self.parts)

    @property
    def events(self) -> int:
        return self.set_aside.events if self.set_aside else self.total.events

    @property
    def error(self) -> str | None:
        return next((part.error for part in self.parts if part.error), None)

    def is_current(self, mapping: str, now: dt.datetime) -> bool:
        expiries = (part.expires for part in self.parts if part.expires)
        return self.mapping == mapping and all(now.timestamp() * 1e6 < time for time in expiries)

    def counts(self, source: Source) -> bool:
        """Whether its events are part of the log, under those settings."""
        if self.fate not in ("damaged", "rotated", "corrected"):
            return self.fate != "dropped"
        if source.changed_files == "auto":
            return self.fate != "corrected"
        return source.changed_files == "keep"

    @property
    def restorable_until(self) -> dt.datetime | None:
        """When a copy that is set aside will be deleted."""
        period = RESTORABLE_IF_DROPPED if self.fate == "dropped" else RESTORABLE
        return self.set_aside.at + period if self.set_aside else None
