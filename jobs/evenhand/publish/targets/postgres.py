"""The PostgreSQL target: a table for each shelf, all replaced in one transaction.

The tables may be made beforehand, with the columns in any order and with others that have defaults.
The table `evenhand_live` (the *ledger*) records whose lists each table holds. All pipelines in a
schema share it, so each of their roles needs rights on it. If the ledger loses its rows,
nothing shows whose the lists are, and their tables must be emptied by hand.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import field_validator

from evenhand.deferred import pa, psycopg
from evenhand.errors import EvenhandError, InputError
from evenhand.publish.safe_text import HIDDEN
from evenhand.publish.targets.base import LiveLists, PlannedLists, Target, TargetError
from evenhand.recommend.shelves import MAIN, USER, Shelf
from evenhand.settings import EnvVarName

if TYPE_CHECKING:
    from airflow.sdk import Connection

# The key of the advisory lock that every delivery and erasure takes.
LOCK = int.from_bytes(b"evenhand")
# PostgreSQL cuts longer names.
MAX_NAME_LENGTH = 63
# libpq gives a failed login no error code. These are its words, the server's and PgBouncer's.
REFUSED_LOGIN = (
    r"authentication failed|no password supplied|does not exist|no such (database|user)|"
    r"pg_hba\.conf|permission denied|not permitted to log in|does not support SSL|"
    r"certificate verify failed|does not match host name|invalid \w+ value|session is read-only"
)
REQUIRED_RIGHTS = ("SELECT", "INSERT", "DELETE")

# An unquoted `user` is PostgreSQL's own login name, so the id columns are renamed.
RENAMED_COLUMNS = {"user": "user_id", "item": "item_id"}
# The columns that every table of lists has, with their types. Any other column is text.
ENTRY_COLUMNS = {
    "item_id": "text NOT NULL",
    "rank": "integer",
    "score": "real NOT NULL",
    "source": "text NOT NULL",
}
LEDGER_COLUMNS = {"table_name": "text", "pipeline": "text", "date": "date", "version": "text"}
# A table gains this column when its pipeline switches reasons on.
REASON_COLUMN = "because"


class Postgres(Target):
    """Keeps PostgreSQL tables equal to the live lists.

    All tables are replaced in one transaction, so readers see the old lists or the new, and are
    never blocked. Grants, indexes and views stay. The table `evenhand_live` says what each holds.
    The role needs `SELECT`, `INSERT` and `DELETE` on them all, and `CREATE` for missing ones.
    """

    checks_ownership = True

    type: Literal["postgres"] = "postgres"
    table: str
    """The table of the main lists, as `table` or `schema.table`, in up to 54 small letters, digits
    or `_`. The list for visitors is in `<table>_visitors`, and a shelf in `<table>_<shelf>`."""
    url_env: EnvVarName = "EVENHAND_POSTGRES_URL"
    """The environment variable that holds the address, such as
    `postgresql://user:password@host/database`."""

    @property
    def title(self) -> str:
        return "PostgreSQL"

    @property
    def title_with_address(self) -> str:
        return f"PostgreSQL's table {self.table} ({self.url_env})"

    def deliver(self, lists: LiveLists) -> None:
        with self._locked_tables() as tables:
            # The last delivery to get the lock must not bring back lists that it read earlier.
            lists = lists.latest()
            tables.require_usable(lists)
            has_new_columns = tables.add_reason_columns(lists)
            if not has_new_columns and not tables.holds(lists):
                tables.replace(lists)
                tables.commit_and_vacuum(lists.pipeline, "ANALYZE, SKIP_LOCKED")
        # A new column locks readers out until it is committed, so the rows follow afterwards.
        if has_new_columns:
            self.deliver(lists)

    def check(self, planned: PlannedLists) -> None:
        with self._locked_tables() as tables:
            tables.require_usable(planned)
            tables.rehearse(planned)

    def holds(self, lists: LiveLists) -> bool:
        with self._tables() as tables:
            return tables.holds(lists)

    def erase(self, users: Sequence[str], lists: LiveLists) -> int:
        # A delivery takes the same lock, so it either ends first or finds the users gone.
        with self._locked_tables() as tables:
            pipeline, version = tables.last_delivery()
            if pipeline is None:
                if tables.of(MAIN)[0].has_rows():
                    raise tables.foreign_rows_error(MAIN)
                for shelf in lists.columns:
                    tables.of(shelf)[0].erase_from_statistics(users)
            if pipeline != lists.pipeline:
                return 0
            lists.require_ownership(f"PostgreSQL's table {self.table}", version)
            delivered = [table for shelf in tables.delivered(pipeline).values() for table in shelf]
            deleted = sum(table.erase(users) for table in delivered)
            tables.commit_and_vacuum(pipeline, "ANALYZE")
            if stale := ", ".join(x.name for x in delivered if x.has_statistics_on(users)):
                raise EvenhandError(
                    "The users' rows are deleted, but PostgreSQL's statistics (pg_stats) still "
                    f"hold an erased id, because this role could not analyse {stale}. "
                    f"Have the owner run `VACUUM ANALYZE {stale}`, then repeat this."
                )
            return deleted

    def check_shelves(self, shelves: Mapping[str, Shelf]) -> None:
        for name in shelves:
            if len(f"{self.table.rpartition('.')[2]}_{name}_visitors") > MAX_NAME_LENGTH:
                raise ValueError(f"shelves.{name} and delivery.table make too long a table's name")

    def variables_for(self, connection: Connection) -> dict[str, str]:
        libpq_keys = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
        options = {key: x for key, x in connection.extra_dejson.items() if key in libpq_keys} | {
            "host": connection.host,
            "port": connection.port,
            "dbname": connection.schema,
            "user": connection.login,
            "password": connection.password,
        }
        filled_in = {key: value for key, value in options.items() if value}
        return {self.url_env: psycopg.conninfo.make_conninfo("", **filled_in)}

    @field_validator("table")
    @classmethod
    def _check_table_name(cls, table: str) -> str:
        # "_visitors" adds nine characters to the name.
        if not re.fullmatch(r"([a-z_][a-z0-9_]{0,62}\.)?[a-z_][a-z0-9_]{0,53}", table):
            raise ValueError("write table or schema.table, in up to 54 small letters, digits or _")
        return table

    @contextmanager
    def _locked_tables(self) -> Iterator[PipelineTables]:
        """Begins a transaction that no other delivery or erasure overlaps."""
        with self._tables() as tables:
            tables.connection.execute("SELECT pg_advisory_xact_lock(%s)", [LOCK])
            yield tables

    @contextmanager
    def _tables(self) -> Iterator[PipelineTables]:
        """Begins a transaction, which is committed if the block ends well."""
        options = self._connection_options()
        try:
            # Behind PgBouncer, the next transaction may be in a session without our statements.
            with psycopg.connect(**options, prepare_threshold=None) as connection:
                # Under a stricter level we would not see what the lock's last holder committed.
                connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
                yield PipelineTables(connection, self.table)
        except psycopg.Error as error:
            raise _target_error(error, options.get("password")) from None

    def _connection_options(self) -> dict[str, Any]:
        address = self.address_from(self.url_env)
        # As libpq divides a URI. An @ in the host or the path is part of an unescaped password.
        authority, _, path = address.partition("://")[2].partition("?")[0].partition("/")
        # libpq's own messages quote pieces of the address, which may be pieces of the password.
        with suppress(psycopg.Error, UnicodeError):
            if "@" not in authority.partition("@")[2] + path:
                defaults = {"connect_timeout": 10, "client_encoding": "utf8"}
                return defaults | psycopg.conninfo.conninfo_to_dict(address)
        raise InputError(
            f"{self.url_env} is not of the form postgresql://user:password@host/database, "
            "with any @, / or % in the password percent-encoded."
        )


def _target_error(error: psycopg.Error, password: str | None) -> TargetError:
    errors = psycopg.errors
    cause = str(error).partition("\n")[0].rstrip(".")
    if password:
        cause = cause.replace(password, HIDDEN)
    if isinstance(error, errors.InsufficientPrivilege | errors.InvalidSchemaName):
        cause += " (to make the tables, the role needs GRANT USAGE, CREATE ON SCHEMA)"
    if error.sqlstate is None:
        return TargetError(cause, is_permanent=bool(re.search(REFUSED_LOGIN, str(error))))
    refusals = (
        errors.ProgrammingError,
        errors.NotSupportedError,
        errors.ReadOnlySqlTransaction,
        errors.ObjectNotInPrerequisiteState,
    )
    return TargetError(cause, is_permanent=isinstance(error, refusals))


class PipelineTables:
    """The tables of a pipeline's main lists and shelves, and the ledger `evenhand_live`.

    The ledger has a row for each shelf, with the pipeline and the version that its table holds.
    The row of a shelf other than the main lists names its pipeline as `shop/similar`.
    """

    def __init__(self, connection: psycopg.Connection, table: str) -> None:
        schema, dot, self._main_name = table.rpartition(".")
        self.connection, self._schema = connection, schema + dot
        ledger_name = f"{self._schema}evenhand_live"
        self.ledger = Table(connection, ledger_name, LEDGER_COLUMNS, "table_name")

    def of(self, shelf: str, columns: Sequence[str] = (USER, *ENTRY_COLUMNS)) -> list[Table]:
        """Returns the table of a shelf's lists and, if they are for users, that of visitors."""
        name = self._schema + self._table_name(shelf)
        renamed = [RENAMED_COLUMNS.get(column, column) for column in columns]
        types = {column: ENTRY_COLUMNS.get(column, "text") for column in renamed}
        lists = Table(self.connection, name, types, f"{renamed[0]}, rank")
        visitors = Table(self.connection, f"{name}_visitors", ENTRY_COLUMNS, "rank")
        return [lists, visitors] if columns[0] == USER else [lists]

    def last_delivery(self, shelf: str = MAIN) -> tuple[str | None, str | None]:
        """Returns the pipeline and the version that the ledger has for a shelf."""
        query = self.ledger.statement("SELECT pipeline, version FROM {table} WHERE table_name = %s")
        name = self._table_name(shelf)
        row = self.ledger.exists() and self.connection.execute(query, [name]).fetchone()
        return row or (None, None)

    def delivered(self, pipeline: str) -> dict[str, list[Table]]:
        """Returns, by shelf, the tables that the ledger has for the pipeline and that exist."""
        query = self.ledger.statement("SELECT table_name, pipeline FROM {table}")
        by_shelf = {}
        for name, writer in self.connection.execute(query).fetchall():
            shelf = writer.partition("/")[2]
            if (name, writer) == (self._table_name(shelf), _writer(pipeline, shelf)):
                lists, visitors = self.of(shelf)
                tables = [lists, visitors] if lists.has_users() else [lists]
                by_shelf[shelf] = [table for table in tables if table.exists()]
        return by_shelf

    def holds(self, lists: LiveLists) -> bool:
        """Whether the ledger names this version, and each table has as many rows as it should."""
        return all(
            self.last_delivery(shelf)[1] == lists.version
            and [table.count() for table in self.of(shelf, columns)] == lists.count_rows(shelf)
            for shelf, columns in lists.columns.items()
        )

    def require_usable(self, planned: PlannedLists) -> None:
        """Raises if a table is somebody else's, or if a right or a column is missing."""
        self.ledger.require_rights()
        for shelf, columns in planned.columns.items():
            tables = self.of(shelf, columns)
            for table in tables:
                table.require_rights()
            if any(table.has_rows() for table in tables):
                writer, version = self.last_delivery(shelf)
                if writer != _writer(planned.pipeline, shelf):
                    raise self.foreign_rows_error(shelf)
                planned.require_ownership(f"PostgreSQL's table {self._table_name(shelf)}", version)
            for table in tables:
                table.require_columns(shelf)

    def foreign_rows_error(self, shelf: str) -> InputError:
        name = self._table_name(shelf)
        return InputError(
            f"delivery.table: {name} or {name}_visitors holds rows that, going by "
            f"{self.ledger.name}, this pipeline did not write. Name another table, or empty them "
            "if the rows can go."
        )

    def rehearse(self, planned: PlannedLists) -> None:
        """Raises whatever PostgreSQL would refuse a delivery with, and changes nothing."""
        self.ledger.rehearse()
        for shelf, columns in planned.columns.items():
            for table in self.of(shelf, columns):
                table.rehearse()
        self.connection.rollback()

    def add_reason_columns(self, lists: LiveLists) -> bool:
        """Adds `because` to the tables that now need it, and says whether there were any."""
        tables = (self.of(shelf, columns)[0] for shelf, columns in lists.columns.items())
        lacking = [table for table in tables if table.lacks_reason_column()]
        for table in lacking:
            # Readers would queue up behind a change that itself waits for a slow reader.
            self.connection.execute("SET LOCAL lock_timeout = '5s'")
            table.execute(f"ALTER TABLE {{table}} ADD {REASON_COLUMN} text")
        return bool(lacking)

    def replace(self, lists: LiveLists) -> None:
        """Replaces all rows. The tables of a shelf that the version lacks are left empty."""
        self.ledger.create()
        earlier = self.delivered(lists.pipeline)
        for shelf in earlier.keys() - lists.columns.keys():
            for table in earlier[shelf]:
                table.clear()
                table.reset_statistics_if_empty()
        names = [self._table_name(shelf) for shelf in {*earlier, *lists.columns}]
        self.ledger.execute("DELETE FROM {table} WHERE table_name = ANY(%s)", names)
        for shelf, columns in lists.columns.items():
            tables = self.of(shelf, columns)
            # These need no filter for erased users: an erasure waits for our lock, and follows.
            tables[0].replace(lists.files[shelf].batches())
            if (visitors := lists.visitors(shelf)) is not None:
                tables[1].replace(visitors.to_batches())
            self.ledger.execute(
                "INSERT INTO {table} ({columns}) VALUES (%s, %s, %s, %s)",
                self._table_name(shelf),
                _writer(lists.pipeline, shelf),
                lists.date,
                lists.version,
            )

    def commit_and_vacuum(self, pipeline: str, options: str) -> None:
        """Commits, and vacuums the tables of lists. PostgreSQL skips those of another owner."""
        delivered = self.delivered(pipeline).values()
        self.connection.commit()
        self.connection.autocommit = True
        for table in (tables[0] for tables in delivered if tables):
            # The change is committed, also if this times out. Autovacuum then does it later.
            with suppress(psycopg.Error):
                table.execute(f"VACUUM ({options}, TRUNCATE false) {{table}}")

    def _table_name(self, shelf: str) -> str:
        return self._main_name if shelf == MAIN else f"{self._main_name}_{shelf}"


def _writer(pipeline: str, shelf: str) -> str:
    """Returns what the ledger's column `pipeline` has for a shelf."""
    return pipeline if shelf == MAIN else f"{pipeline}/{shelf}"


@dataclass(frozen=True)
class Table:
    """One table. If it was made beforehand, it may have more columns, and in any order.

    Attributes:
        connection: The connection, within its transaction.
        name: Its name, with any schema in front.
        columns: The type of each column that a delivery fills.
        primary_key: Its columns, with commas between them.
    """

    connection: psycopg.Connection
    name: str
    columns: dict[str, str]
    primary_key: str

    def statement(self, text: str) -> psycopg.sql.Composed:
        """Returns `text` as SQL, with {table} and {columns} filled in and quoted."""
        sql = psycopg.sql
        columns = sql.SQL(", ").join(map(sql.Identifier, self.columns))
        return sql.SQL(text).format(table=self._identifier, columns=columns)

    def execute(self, text: str, *parameters: object) -> psycopg.Cursor:
        return self.connection.execute(self.statement(text), parameters or None)

    def exists(self) -> bool:
        return self._look_up("SELECT to_regclass(%s)") != [None]

    def has_rows(self) -> bool:
        return self.exists() and bool(self.execute("SELECT 1 FROM {table} LIMIT 1").fetchone())

    def has_users(self) -> bool:
        return RENAMED_COLUMNS[USER] in self._existing_columns()

    def lacks_reason_column(self) -> bool:
        existing = self._existing_columns()
        return bool(existing) and REASON_COLUMN in self.columns and REASON_COLUMN not in existing

    def count(self) -> int | None:
        """Returns the number of rows, or None if the table does not exist."""
        if not self.exists():
            return None
        return int(self.execute("SELECT count(*) FROM {table}").fetchall()[0][0])

    def require_rights(self) -> None:
        if self.exists() and not all(
            self._look_up("SELECT has_table_privilege(%s, %s)", right)[0]
            for right in REQUIRED_RIGHTS
        ):
            role = psycopg.sql.Identifier(self.connection.info.user).as_string()
            raise InputError(
                f"delivery needs a right in PostgreSQL, which the owner of {self.name} can give: "
                f"GRANT {', '.join(REQUIRED_RIGHTS)} ON {self._identifier.as_string()} TO {role};"
            )

    def require_columns(self, shelf: str) -> None:
        """Raises if the table exists, and its columns could not take the shelf's lists."""
        existing = self._existing_columns()
        missing = [name for name in self.columns if name not in (*existing, REASON_COLUMN)]
        if existing and missing:
            is_key = missing[0] == self.primary_key.partition(",")[0]
            hint = " A shelf whose `for` has changed needs a new name." if is_key and shelf else ""
            raise InputError(f"delivery.table: {self.name} has no column {missing[0]}.{hint}")
        required = self._look_up(
            "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(%s) AND attnum > 0 "
            "AND attnotnull AND NOT atthasdef AND attidentity = ''"
        )
        if unfilled := [name for name in required if name not in self.columns]:
            raise InputError(
                f"delivery.table: the column {unfilled[0]} of {self.name} is NOT NULL, and the "
                "lists have no value for it. Give it a default."
            )
        is_owner = "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = to_regclass(%s)"
        if self.lacks_reason_column() and self._look_up(is_owner) == [False]:
            raise InputError(
                f"The reasons need a column, which only the owner of {self.name} can add: "
                f"ALTER TABLE {self._identifier.as_string()} ADD {REASON_COLUMN} text;"
            )

    def create(self) -> None:
        # IF NOT EXISTS would ask for the right to create tables even where the table is there.
        if not self.exists():
            columns = ", ".join(f"{name} {type_}" for name, type_ in self.columns.items())
            self.execute(f"CREATE TABLE {{table}} ({columns}, PRIMARY KEY ({self.primary_key}))")

    def clear(self) -> None:
        # After TRUNCATE or a rename, a reader with an older snapshot would find the table empty.
        # DELETE also blocks no reader, and keeps grants, indexes and views.
        self.execute("DELETE FROM {table}")

    def replace(self, batches: Iterable[pa.RecordBatch]) -> None:
        self.create()
        self.clear()
        self._copy_in(batches)

    def rehearse(self) -> None:
        """Runs the statements of `replace` on no rows. The caller rolls them back."""
        self.create()
        self.execute("DELETE FROM {table} WHERE false")
        if not self.lacks_reason_column():
            self._copy_in([])

    def erase(self, users: Sequence[str]) -> int:
        """Deletes those users' rows, if the table has users, and counts them."""
        if not self.has_users():
            return 0
        deleted = self.execute("DELETE FROM {table} WHERE user_id = ANY(%s)", list(users)).rowcount
        self.reset_statistics_if_empty()
        return deleted

    def erase_from_statistics(self, users: Sequence[str]) -> None:
        """Clears the ids that a table emptied by hand still has in the planner's statistics."""
        if not self.has_users():
            return
        self.reset_statistics_if_empty()
        if self.has_statistics_on(users):
            raise EvenhandError(
                f"PostgreSQL's statistics (pg_stats) of the empty table {self.name} still hold an "
                "erased id, and this role cannot clear them. Repeat this as the table's owner."
            )

    def reset_statistics_if_empty(self) -> None:
        """Clears the planner's sample of ids from a table that has no rows.

        ANALYZE leaves the statistics of such a table alone, so it is given one row for a moment.
        """
        # This is valid as text, as a number and as a uuid, so it fits a table made beforehand.
        placeholder = "0" * 32
        if not self.has_rows():
            with suppress(psycopg.Error), self.connection.transaction():
                self._copy_in([pa.record_batch({name: [placeholder] for name in self.columns})])
                self.execute("ANALYZE {table}")
                self.clear()

    def has_statistics_on(self, users: Sequence[str]) -> bool:
        """Whether one of these ids is among the samples that PostgreSQL's planner keeps."""
        query = (
            "SELECT 1 FROM pg_stats JOIN pg_class ON relname = tablename "
            "JOIN pg_namespace ON pg_namespace.oid = relnamespace AND nspname = schemaname "
            "WHERE pg_class.oid = to_regclass(%s) AND attname = 'user_id' "
            "AND (most_common_vals::text::text[] || histogram_bounds::text::text[]) && %s"
        )
        return bool(self._look_up(query, list(users)))

    def _copy_in(self, batches: Iterable[pa.RecordBatch]) -> None:
        from pyarrow import csv

        statement = self.statement("COPY {table} ({columns}) FROM STDIN (FORMAT csv)")
        with self.connection.cursor().copy(statement) as copy:
            for batch in batches:
                text = pa.BufferOutputStream()
                csv.write_csv(batch, text, csv.WriteOptions(include_header=False))
                copy.write(text.getvalue().to_pybytes())

    def _existing_columns(self) -> list[str]:
        """Returns the columns in the database, which are none if the table does not exist."""
        return self._look_up("SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(%s)")

    def _look_up(self, query: str, *parameters: object) -> list[Any]:
        """Returns the first column of a query whose first parameter is the table's name."""
        rows = self.connection.execute(query, [self._identifier.as_string(), *parameters])
        return [row[0] for row in rows]

    @property
    def _identifier(self) -> psycopg.sql.Identifier:
        return psycopg.sql.Identifier(*self.name.split("."))
