"""The base class of delivery targets, and the lists that a target is given."""

from __future__ import annotations

import datetime as dt
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from evenhand.config.delivery import TargetSettings
from evenhand.deferred import pa, pc, pq
from evenhand.errors import InputError
from evenhand.recommend.shelves import MAIN, USER
from evenhand.storage import Location

if TYPE_CHECKING:
    from airflow.sdk import Connection

    from evenhand.ingest.erased import ErasedUsers
    from evenhand.publish.files import ListFiles
    from evenhand.spark.tasks import Workers


class Target(TargetSettings):
    """A copy outside the home that is kept equal to the live lists. Its fields are its settings.

    A subclass needs only `deliver`. Runs, `rollback`, `deliver` and `forget` all call that, in the
    driver or with no Spark at all. The other methods are optional. So is `check_shelves(shelves)`,
    which is called as the pipeline file loads, and raises ValueError for shelves it cannot hold.

    Every run records the settings, so keep passwords in environment variables. A field named `path`
    is taken from the folder of the pipeline file.

    A `TargetError` or an `OSError` in a method means that the target is down: the lists go live
    without it, the run fails, and Airflow retries. Any other exception is a fault in the class, and
    is reported with its file and line.

    Example:
        >>> import csv, tempfile
        >>> from pathlib import Path
        >>> class CsvFile(Target):
        ...     path: Path
        ...
        ...     def deliver(self, lists):
        ...         draft = self.path.with_suffix(".draft")
        ...         with draft.open("w", newline="", encoding="utf-8") as file:
        ...             writer = csv.writer(file)
        ...             writer.writerows((x["user"], x["rank"], x["item"]) for x in lists.rows())
        ...         draft.replace(self.path)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     target = CsvFile(path=f"{folder}/lists.csv")
        ...     target.deliver(LiveLists.example(folder))
        ...     target.path.read_text().split()
        ['ann,1,mug', 'ann,2,tea', 'bob,1,jug']
    """

    # The module that the target needs, if that comes with the pip extra named like its type.
    library: ClassVar[str | None] = None
    # True if the target stores which version it holds, and passes that to `require_ownership`.
    # If False, Evenhand checks ownership for it, by assuming that it holds the live version.
    checks_ownership: ClassVar[bool] = False

    @abstractmethod
    def deliver(self, lists: LiveLists) -> None:
        """Replaces all that the target holds with these lists.

        Readers should see the old lists or the new, and never a mix. It may be called again with
        the same lists, and is called again if others go live or a user is erased meanwhile.

        Args:
            lists: The live lists.
        """

    def check(self, planned: PlannedLists) -> None:
        """Raises, before a run trains, if `deliver` would be refused. It changes nothing.

        Args:
            planned: The shelves and columns that the run will deliver.

        Raises:
            TargetError: With `is_permanent`, to stop the run. An outage does not stop it.
        """

    def holds(self, lists: LiveLists) -> bool | None:
        """Says whether the target has all of these lists, so that runs can warn if it has not.

        Args:
            lists: The live lists.

        Returns:
            True or False, or None if the target cannot tell, which is the default.
        """
        return None

    def erase(self, users: Sequence[str], lists: LiveLists) -> int:
        """Removes users' lists from every shelf. By default, it delivers `lists` again.

        Args:
            users: The ids to remove.
            lists: The live lists, which no longer have those users.

        Returns:
            How many recommendations it removed, or 0 if it does not know.
        """
        self.deliver(lists)
        return 0

    def variables_for(self, connection: Connection) -> dict[str, str]:
        """Turns an Airflow connection into the environment variables that the target reads.

        Args:
            connection: The one that `schedule.delivery_connection` names.

        Returns:
            The variables, which only the tasks that reach the target are given.
        """
        raise InputError(f"{self.title} takes no connection: remove schedule.delivery_connection.")

    @property
    def title_with_address(self) -> str:
        """What the message of a `TargetError` calls the target."""
        return self.title

    def address_from(self, variable: str) -> str:
        """Returns the address in an environment variable, or raises a refusal that names it."""
        if address := os.environ.get(variable, "").strip():
            return address
        raise InputError(f"delivery needs {self.title}'s address in the variable {variable}.")


class TargetError(Exception):
    """A target could not do what it was asked. Evenhand adds what that was to the message.

    Args:
        cause: Why, without a password or a user's id.
        is_permanent: True if it will fail again until somebody changes a setting or a right, and
            False for an outage.
    """

    def __init__(self, cause: str, is_permanent: bool = False) -> None:
        super().__init__(cause)
        self.is_permanent = is_permanent


@dataclass(frozen=True)
class PlannedLists:
    """What is known of a pipeline's lists before they are made.

    Attributes:
        pipeline: The pipeline's name.
        columns: The names of each shelf's columns, with the main lists under "". The first column
            says whose list a row is in: `user`, or `for_item` or the like. Then come `item`,
            `rank`, `score`, `source` and, in lists for users with reasons, `because`.
        require_ownership: Call it with a name for the target and the version that it holds. It
            raises if another home made that version, unless this one is taking over.
    """

    pipeline: str
    columns: Mapping[str, Sequence[str]]
    require_ownership: Callable[[str, str | None], None]

    def is_for_users(self, shelf: str = MAIN) -> bool:
        """Whether the shelf has a list for each user, and not for each item or value."""
        return self.columns[shelf][0] == USER


@dataclass(frozen=True)
class LiveLists(PlannedLists):
    """The lists of the live version. Most targets need only `rows` or `batches`, and `visitors`.

    Attributes:
        version: The version's name.
        date: The day that the lists are for.
        files: Each shelf's Parquet files, for a target that reads them in parallel. Unlike
            `batches`, they may still hold a user whom `forget` is erasing at this moment.
        workers: Its `map(function, tasks)` runs on Spark's executors, if there are any.
        latest: Returns the lists that are live now, for a target that has waited for a lock.
        erased_users: Returns the record of erased users as it is now.
    """

    version: str
    date: dt.date
    files: Mapping[str, ListFiles]
    workers: Workers
    latest: Callable[[], LiveLists]
    erased_users: Callable[[], ErasedUsers]

    def rows(self, shelf: str = MAIN) -> Iterator[dict[str, Any]]:
        """Yields each recommendation as a dict. A list's rows are together, in order of rank.

        Args:
            shelf: A key of `columns`. The default is the main lists.
        """
        for batch in self.batches(shelf):
            yield from batch.to_pylist()

    def batches(self, shelf: str = MAIN) -> Iterator[pa.RecordBatch]:
        """Yields the same as `rows` in Arrow batches, which is much faster.

        Args:
            shelf: A key of `columns`. The default is the main lists.
        """
        erased = self.erased_users() if self.is_for_users(shelf) else None
        for batch in self.files[shelf].batches():
            yield batch.filter(pc.invert(erased.among(batch[USER]))) if erased else batch

    def visitors(self, shelf: str = MAIN) -> pa.Table | None:
        """Returns the list for people who have none of their own, without the column `user`.

        Args:
            shelf: A key of `columns`. The default is the main lists.

        Returns:
            The list, or None for a shelf that is not for users.
        """
        return self.files[shelf].visitors.read_table() if self.is_for_users(shelf) else None

    def count_rows(self, shelf: str = MAIN) -> list[int]:
        """Counts the rows of a shelf's lists, and then those of any list for visitors."""
        files = self.files[shelf]
        tables = [files.parts(), [files.visitors]] if self.is_for_users(shelf) else [files.parts()]
        return [
            sum(pq.read_metadata(file.path, filesystem=file.file_system).num_rows for file in table)
            for table in tables
        ]

    @staticmethod
    def example(folder: str | Path) -> LiveLists:
        """Returns the lists of two users, on which to try a target.

        Args:
            folder: An existing folder, to which their files are written.
        """
        from evenhand.ingest.erased import ErasedUsers
        from evenhand.publish.files import PUBLISHED_SCHEMA, ListFiles
        from evenhand.spark.tasks import Workers

        columns = [["ann", "ann", "bob"], ["mug", "tea", "jug"], [1, 2, 1], [0.5, 0.25, 0.75]]
        table = pa.table([*columns, ["model"] * 3], schema=PUBLISHED_SCHEMA)
        files = ListFiles(Location.of(folder))
        (files.lists / "part-00000.parquet").write_table(table)
        files.visitors.write_table(table.drop_columns(USER)[:2])
        lists = LiveLists(
            pipeline="shop",
            columns={MAIN: table.column_names},
            require_ownership=lambda target_name, version: None,
            version="example",
            date=dt.date(2024, 3, 1),
            files={MAIN: files},
            workers=Workers(None),
            latest=lambda: lists,
            erased_users=lambda: ErasedUsers.read(files.folder),
        )
        return lists
