"""What is remembered about one copy of a log file."""

import datetime as dt
import fnmatch
import posixpath
import re
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from evenhand.ingest.parts import Part, RowCounts
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.settings import Format, SourceSettings
from evenhand.storage import Location

# Whether a copy is what its file holds now, or what a file held that is gone or was overwritten.
FileStatus = Literal["present", "gone", "overwritten"]
# Why a copy's events do not count:
#   replaced  its file was overwritten, and source.changed_files is replace;
#   missing   its file is gone, and source.missing_files is drop;
#   dropped   `evenhand drop` named its file;
#   tried     no night has seen it, since its file changed after a trial had read it;
#   guessed   release 0.2 took the file's new content for a correction.
Reason = Literal["replaced", "missing", "dropped", "tried", "guessed"]

# Removing a file is how a user gets rid of a sensitive one, so its copy must not linger.
# Rows that were left out on a guess are never deleted.
RESTORABLE_DAYS = {"replaced": 30, "missing": 1, "dropped": 30, "tried": 30}


class SetAside(BaseModel):
    """Why and since when a copy's events do not count, and how many they were."""

    reason: Reason
    at: dt.datetime
    events: int

    @property
    def until(self) -> dt.datetime | None:
        """When the copy will be deleted, if ever."""
        days = RESTORABLE_DAYS.get(self.reason)
        return self.at + dt.timedelta(days) if days else None

    def is_over(self, now: dt.datetime) -> bool:
        return self.until is not None and self.until <= now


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
    status: FileStatus = "present"
    set_aside: SetAside | None = None
    # The user asked for its rows back, which overrules the settings that left them out.
    is_restored: bool = False
    # Its last line was half written, and is not in the copy.
    is_unfinished: bool = False
    # Which erased users the copy has been cleared of, and how many rows that removed.
    cleared_of: str = ""
    erased_rows: int = 0
    # What the whole file showed of how it is written, once its copy is only an excerpt.
    format: Format | None = None
    decimal: str | None = None
    # The key of the mapping that the parts were made with.
    mapping: str | None = None
    parts: list[Part] = Field(default_factory=list)
    # What the file held before it last grew, so that the new rows can be judged by themselves.
    before_growing: RowCounts | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_formats(cls, stored: Any) -> Any:
        """Format 1 had a flag `rotated`, and format 2 a `fate`."""
        fate = "rotated" if stored.get("rotated") else stored.get("fate")
        if not fate:
            return stored
        reason = {"corrected": "guessed", "dropped": "missing"}.get(fate, "replaced")
        return stored | {
            "status": "gone" if fate in ("gone", "dropped") else "overwritten",
            "set_aside": stored.get("set_aside") and stored["set_aside"] | {"reason": reason},
            "is_restored": fate == "restored",
        }

    def but(self, **changes: Any) -> "Entry":
        return self.model_copy(update=changes)

    def unread(self) -> "Entry":
        """This entry without its parts, which are made again from the copy when needed."""
        return self.but(mapping=None, parts=[], before_growing=None)

    def moved(self, old: str, new: str, source: str) -> "Entry":
        """This entry after its log has moved. A file restored from another log keeps its path."""
        path = re.sub(rf"^{re.escape(old)}(?=/|$)", lambda _: new, self.path)
        return self.but(path=path, source=source)

    def without_rejected_files(self) -> "Entry":
        parts = [part.model_copy(update={"rejected_file": None}) for part in self.parts]
        return self.but(parts=parts)

    def with_excerpt(self, copy_file: str, whole: TabularFile) -> "Entry":
        """This entry with an excerpt of `whole` for its copy, to be read as `whole` was."""
        decimal = self.decimal if whole.dialect.decimal else whole.decimal
        return self.unread().but(copy_file=copy_file, format=whole.format, decimal=decimal)

    def file(self, folder: Location) -> File:
        return File(self.path, folder / self.copy_file, self.format, self.decimal)

    @property
    def name(self) -> str:
        """The file's path within the log, since partitions often have files of one name."""
        inner = self.path.removeprefix(f"{base_of(self.source)}/")
        return posixpath.basename(inner) if inner == self.path else inner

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
    def total(self) -> RowCounts:
        return RowCounts.sum(part.total for part in self.parts)

    @property
    def events(self) -> int:
        return self.set_aside.events if self.set_aside and not self.mapping else self.total.events

    @property
    def reason(self) -> Reason | None:
        return self.set_aside.reason if self.set_aside else None

    @property
    def error(self) -> str | None:
        return next((part.error for part in self.parts if part.error), None)

    def is_current(self, mapping: str, now: dt.datetime) -> bool:
        expiries = (part.expires for part in self.parts if part.expires)
        return self.mapping == mapping and all(now.timestamp() * 1e6 < time for time in expiries)

    def reason_to_leave_out(self, source: SourceSettings, is_missing: bool) -> Reason | None:
        """Why these earlier rows of a file do not count under those settings, or None if they do.

        `is_missing` says that the log has no file of this name any more.
        """
        if self.is_restored:
            return None
        if is_missing and source.missing_files == "drop" and self.reason != "tried":
            return "missing"
        if self.reason in ("missing", "dropped", "tried"):
            return self.reason
        if self.status == "overwritten" and source.changed_files == "replace":
            return "replaced"
        return "guessed" if self.reason == "guessed" and source.changed_files == "auto" else None

    def left_out(self, reason: Reason, now: dt.datetime) -> "Entry":
        """This entry set aside. Its time to be restored in starts again if the reason is new."""
        since = self.set_aside.at if self.set_aside and self.reason == reason else now
        set_aside = SetAside(reason=reason, at=since, events=self.events)
        return self.unread().but(set_aside=set_aside, is_restored=False)


def base_of(source: str) -> str:
    """Returns a `source.path` up to the first name with a wildcard in it."""
    return re.sub(r"/[^/]*[*?].*", "", Location.of(source).address)


def is_named(path: str, name: str) -> bool:
    """Whether `name` is the file's name, the end of its path, or a pattern for either."""
    ending = posixpath.join("*", name.removeprefix("./").lstrip("/"))
    return path.endswith(ending[1:]) or fnmatch.fnmatchcase(path, ending)
