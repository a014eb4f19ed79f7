"""Erases users from a folder of what runs put out: a version, a comparison or MLflow's copies."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.ingest.validation import data_docs
from evenhand.publish.erasure import tables
from evenhand.publish.erasure.folders import Folder
from evenhand.publish.erasure.old_passages import clean_message, clean_report
from evenhand.publish.safe_text import map_strings

# A sample shows somebody's history. It does not say whose, so it may be an erased user's.
_SAMPLES = re.compile(r'<section id="samples".*?</section>', re.DOTALL)
_NO_SAMPLES = (
    '<section id="samples"><p>The sample lists were removed from this report when a user was '
    "erased, since one of them may have been that user's.</p></section>"
)


class Outputs:
    """One sweep of one folder. Only files that change are written."""

    def __init__(
        self, folder: Folder, matcher: tables.ErasedUserMatcher, is_abandoned: bool = False
    ) -> None:
        """In a folder that `is_abandoned`, a file that cannot be read is deleted, not reported."""
        self.folder, self.matcher, self.is_abandoned = folder, matcher, is_abandoned
        self.files = folder.files()
        self.removed: Counter[str] = Counter()
        self.unreadable: list[PurePosixPath] = []
        # The erased users' numbers in each part of a version's `users`.
        self._numbers: dict[PurePosixPath, list[int]] = {}

    def erase(self) -> None:
        parquet = [name for name in self.files if name.suffix == ".parquet"]
        users = [name for name in parquet if "users" in name.parent.parts]
        # Only `users` tells whose factors are whose, so it goes last: a repeat can then finish.
        for name in parquet:
            # It is one file, or a folder of them.
            version, is_factors, _ = f"/{name}".partition("/factors/users.parquet")
            if is_factors:
                self._drop_factors(name, [x for x in users if f"/{x.parent}" == f"{version}/users"])
        for name in [name for name in parquet if "lists" in name.parent.parts] + users:
            kind = "user record" if name in users else "recommendation"
            self._drop_rows(name, "user", self.matcher.among, kind)
        for name in self.files:
            if name.name == "report.html":
                self._clean_report(name)
            elif name.parts[-2:] == (data_docs.FOLDER, data_docs.RESULT):
                self._clean_data_docs(name)
            elif name.suffix == ".json":
                self._clean_document(name)
            elif name.match(".*.tmp"):
                # A write that was cut short, as by a crash of an earlier `forget`, left it.
                self._delete(name)

    def _drop_factors(self, name: PurePosixPath, users: list[PurePosixPath]) -> None:
        for part in (part for part in users if part not in self._numbers):
            with self._reading(part), self.folder.open(part) as file:
                self._numbers[part] = tables.numbers_of(file, self.matcher)
        if numbers := [number for part in users for number in self._numbers.get(part, ())]:
            is_erased = partial(pc.is_in, value_set=pa.array(numbers, pa.int32()))
            self._drop_rows(name, "number", is_erased, "factor row")

    def _drop_rows(self, name: PurePosixPath, column: str, test: tables.Test, kind: str) -> None:
        with self._reading(name), self.folder.open(name) as file:
            if tables.holds(file, column, test):
                content, dropped = tables.without(file, column, test)
                # Spark refuses a file that differs from its checksum, and does without one.
                if (checksum := name.with_name(f".{name.name}.crc")) in self.files:
                    self.folder.delete(checksum)
                self.folder.replace(name, content)
                self.removed[kind] += dropped

    def _clean_report(self, name: PurePosixPath) -> None:
        with self._reading(name), self.folder.open(name) as file:
            page = file.read().decode()
            cleaned = _SAMPLES.sub(_NO_SAMPLES, clean_report(page))
            if cleaned != page:
                self.folder.replace(name, cleaned.encode())
                self.removed["report passage"] += 1

    def _clean_data_docs(self, name: PurePosixPath) -> None:
        """Drops the values that release 0.1 stored for checks on users."""
        with self._reading(name), self.folder.open(name) as file:
            result = json.loads(file.read())
            cleaned = data_docs.without_user_ids(result)
            if json.dumps(cleaned, sort_keys=True) != json.dumps(result, sort_keys=True):
                # Only the result tells what the page shows, so the page goes first.
                page = data_docs.render_page(cleaned).encode()
                self.folder.replace(name.with_name(data_docs.PAGE), page)
                self.folder.replace(name, json.dumps(cleaned, indent=1).encode())
                self.removed["report passage"] += 1

    def _clean_document(self, name: PurePosixPath) -> None:
        with self._reading(name), self.folder.open(name) as file:
            document = json.loads(file.read())
            cleaned = map_strings(document, clean_message)
            # As text, because NaN equals nothing.
            if json.dumps(cleaned) != json.dumps(document):
                self.folder.replace(name, json.dumps(cleaned, indent=1).encode())
                self.removed["message"] += 1

    def _delete(self, name: PurePosixPath) -> None:
        self.folder.delete(name)
        self.removed["unfinished file"] += 1

    @contextmanager
    def _reading(self, name: PurePosixPath) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # Retention has removed it meanwhile.
        except ValueError:
            if self.is_abandoned:
                self._delete(name)
            elif name not in self.unreadable:
                self.unreadable.append(name)
