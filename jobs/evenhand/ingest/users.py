"""Reads a users file or table, for a run and the API alike.

Only the ids and the attributes are kept, and no row of an erased user. A file passes through the
driver a block at a time, as the log's files do when they are copied. A table stays on Spark's
executors, but for the first rows, from which its columns are recognised.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from evenhand.errors import InputError, printable
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.items import files_of_date
from evenhand.ingest.readers.attributes import joined_attributes
from evenhand.ingest.readers.column_names import ExpectedColumns
from evenhand.ingest.readers.files import File, list_files
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.values import NULL_TEXT, as_ids, id_faults, null_unless
from evenhand.ingest.recognition.users import attribute_columns, user_id_column
from evenhand.ingest.settings import UsersSettings
from evenhand.ingest.sources.base import Source
from evenhand.ingest.sources.row_sources import Snapshot, explained_errors
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.parquet import TableStore
from evenhand.storage import Location

# The name of the table of parsed rows, which are `tables.USER_ROWS`.
USER_ROWS = "users-file"
# A table's columns are recognised from so many rows.
SAMPLE_ROWS = 1_000
# One bad row is a large share of a small file, so this many never stop a run.
FEW_REJECTED_USERS = 10
_ARROW_SCHEMA = pa.schema(
    {"id": pa.string(), "position": pa.int64(), "cells": pa.string(), "reason": pa.string()}
)


@dataclass(frozen=True)
class UsersSchema:
    """Which columns of a users file are read."""

    settings: UsersSettings
    id_column: str
    attributes: list[str]

    @staticmethod
    def of(
        settings: UsersSettings, files: list[File], log: Source, spark: SparkSession | None
    ) -> "UsersSchema":
        """Recognises what `settings` leave unset, from the first rows and the ingested `log`.

        Raises:
            Question: If the column of ids is ambiguous.
            InputError: If the files have no rows, or lack a column that the settings name.
        """
        opened = (_open(file, settings) for file in files)
        with_rows = (x for x in opened if next(x.read(x.header[:1], sample=True), None))
        if (table := next(with_rows, None)) is None:
            raise InputError(f"{settings.address} has no rows of users.")
        if settings.columns.user:
            id_column = table.column(settings.columns.user, "users.columns.user")
        else:
            log_column = str(log.frozen.source.columns.user)
            id_column = user_id_column(table, log_column, partial(log.sample_ids, spark, "user"))
        if missing := [name for name in settings.attributes or () if not table.find(name)]:
            raise table.missing_column(missing[0], "users.attributes")
        named = dict.fromkeys(table.column(name, "") for name in settings.attributes or ())
        if id_column in named:
            raise InputError(f"users.attributes: {id_column} holds the users' ids, so remove it.")
        return UsersSchema(settings, id_column, list(named) or attribute_columns(table, id_column))

    @property
    def recognised(self) -> list[str]:
        """Phrases for the run's summary, on what the settings did not say."""
        phrases = [] if self.settings.columns.user else [f"id in the users file: {self.id_column}"]
        if not self.settings.attributes:
            phrases.append(f"users' attributes: {', '.join(self.attributes)}")
        return list(map(printable, phrases))

    def parse(self, file: File, erased: ErasedUsers) -> Iterator[dict[str, pa.Array]]:
        """Yields blocks of `tables.USER_ROWS`, still without their `position`."""
        if (table := _open(file, self.settings)).is_blank:
            return
        id_column = table.column(self.id_column, "users.columns.user")
        present = [table.column(name, "") for name in self.attributes if table.may_have(name)]
        for rows in table.read([id_column, *present]):
            ids, reason = as_ids(rows.columns[id_column], whole=True), rows.problem
            faults = id_faults(rows.columns[id_column], ids, id_column)
            for mask, fault in ((ids.is_null(), f"{id_column} is empty"), *faults):
                reason = pc.coalesce(reason, pc.if_else(mask, fault, NULL_TEXT))
            columns = {
                "id": null_unless(reason.is_null(), ids),
                "cells": null_unless(
                    reason.is_null(), joined_attributes(rows, table, self.attributes)
                ),
                "reason": reason,
            }
            is_kept = pc.invert(erased.among(ids))
            yield {name: column.filter(is_kept) for name, column in columns.items()}


@dataclass(frozen=True)
class UsersFile:
    """What reading a users file or table found."""

    schema: UsersSchema
    # The number of rows by the reason for which they were rejected. None counts the usable rows.
    rows_by_reason: Counter[str | None]

    def warnings(self, max_rejected: float) -> list[str]:
        """Returns a warning if rows were rejected. Their text is personal, and is kept nowhere.

        Raises:
            InputError: They are more than that share of the rows.
        """
        rows = self.rows_by_reason.total()
        if not (rejected := rows - self.rows_by_reason[None]):
            return []
        reason = next(reason for reason, _ in self.rows_by_reason.most_common() if reason)
        message = (
            f"{rejected:,} of {rows:,} rows of {self.schema.settings.address} were rejected, most "
            f"often because {reason}."
        )
        if rejected > max(max_rejected * rows, FEW_REJECTED_USERS):
            raise InputError(f"{message} Mend them, or raise validation.max_rejected.")
        return [message]


def read_users_file(
    settings: UsersSettings,
    log: Source,
    spark: SparkSession | None,
    erased: ErasedUsers,
    to: Location,
) -> UsersFile:
    """Parses the files at `users.path` into the table `USER_ROWS`, within the folder `to`."""
    if not (files := files_of_date(log.frozen.date, list_files(settings.address).files())):
        raise InputError(f"There is no file at {settings.address} (users.path).")
    schema = UsersSchema.of(settings, files, log, spark)
    rows_by_reason: Counter[str | None] = Counter()
    with (
        (to / USER_ROWS / "part-00000.parquet").writing() as stream,
        pq.ParquetWriter(stream, _ARROW_SCHEMA) as writer,
    ):
        for block in (block for file in files for block in schema.parse(file, erased)):
            block["position"] = pa.array(rows_by_reason.total() + np.arange(len(block["id"])))
            writer.write_table(pa.table(block, schema=_ARROW_SCHEMA))
            for entry in block["reason"].value_counts().to_pylist():
                rows_by_reason[entry["values"]] += entry["counts"]
    return UsersFile(schema, rows_by_reason)


def read_users_table(
    settings: UsersSettings,
    snapshot: Snapshot,
    log: Source,
    erased: ErasedUsers,
    store: TableStore,
) -> UsersFile:
    """Parses a table's rows, which the `store` then keeps as `USER_ROWS`."""
    sample = snapshot.first_rows(SAMPLE_ROWS)
    schema = UsersSchema.of(settings, [sample], log, snapshot.frame.sparkSession)

    def parse(blocks: Iterator[Block]) -> Iterator[Columns]:
        for block in blocks:
            file = File.from_rows(settings.address, pa.Table.from_batches([block.batch]))
            # A table's rows have no order.
            for rows in schema.parse(file, erased):
                yield {**rows, "position": np.zeros(len(rows["id"]), np.int64)}

    needed = snapshot.frame.select(snapshot.columns_behind([schema.id_column, *schema.attributes]))
    with explained_errors(settings):
        kept = store.keep(USER_ROWS, map_partitions(needed, parse, tables.USER_ROWS))
    counts = kept.groupBy("reason").count().collect()
    return UsersFile(schema, Counter({row["reason"]: row["count"] for row in counts}))


def _open(file: File, settings: UsersSettings) -> TabularFile:
    names = [*filter(None, [settings.columns.user]), *(settings.attributes or ())]
    return TabularFile(file, settings, "users", ExpectedColumns(names))
