"""The Redis target: a hash for each shelf, with a field for each user or item.

New lists are written to drafts beside the live hashes, and one transaction renames them all. A
draft is named for what it holds, so two deliveries at once write the same fields, and need no lock.
"""

from __future__ import annotations

import itertools
import json
import re
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote, urlencode, urlsplit

from pydantic import Field

from evenhand.deferred import np, pa, pc, pq, redis
from evenhand.errors import InputError
from evenhand.publish.targets.base import LiveLists, PlannedLists, Target, TargetError
from evenhand.recommend.shelves import MAIN
from evenhand.settings import EnvVarName
from evenhand.storage import Location

if TYPE_CHECKING:
    from airflow.sdk import Connection

# Errors that Redis stops replying with by itself. Any other error that it replies is a refusal.
TEMPORARY_ERRORS = r"maxmemory|BUSY|MASTERDOWN|MISCONF|NOREPLICAS|TRYAGAIN|is down"
# Redis serves nobody else during a command, and this many lists take it about a millisecond.
LISTS_PER_COMMAND = 1_000
BATCH_ROWS = 200_000
# A delivery starts again when another delivery, a rollback, an erasure or an eviction interferes.
MAX_TRIES = 5
# No id is empty, so this field is free for the list of unknown visitors.
VISITORS_FIELD = ""
# A random token in the hash `<prefix>:live`, and in each draft's name. An erasure outdates all
# drafts by deleting it. It does not replace it, as a Redis over `maxmemory` takes only deletes.
GENERATION_FIELD = "generation"
# The arrays in a list's JSON object, by the column that each is made from.
JSON_ARRAYS = {"item": "items", "because": "because"}


class Redis(Target):
    """Keeps a Redis hash for each shelf equal to the live lists. It needs the extra `redis`.

    Each value is JSON, such as `{"items":["22423","85123A"]}`. New lists are written beside the old
    ones and swapped in by one transaction, so Redis needs room for two versions, and a
    `maxmemory-policy` that evicts only keys with an expiry. Over `maxmemory` it takes no new lists,
    but `forget` still works. The Redis user needs transactions, and all keys under the prefix.
    """

    library = "redis"
    checks_ownership = True

    type: Literal["redis"] = "redis"
    prefix: str = Field(pattern=r"^[^\s:]+(:[^\s:]+)*$", max_length=200)
    """What every key begins with. The main lists are in `<prefix>:lists`, a shelf is in
    `<prefix>:lists:<shelf>`, and `<prefix>:live` has their `date` and `version`."""
    url_env: EnvVarName = "EVENHAND_REDIS_URL"
    """The environment variable that holds the address, such as
    `rediss://user:password@host:6379/0`. Spark's executors must be able to reach it too."""

    @property
    def title_with_address(self) -> str:
        return f"Redis ({self.url_env})"

    def deliver(self, lists: LiveLists) -> None:
        with self._keys() as keys:
            keys.deliver(lists)

    def check(self, planned: PlannedLists) -> None:
        with self._keys() as keys:
            keys.require_own(planned)
            keys.rehearse()

    def holds(self, lists: LiveLists) -> bool:
        with self._keys() as keys:
            return keys.holds(lists, keys.read_state())

    def erase(self, users: Sequence[str], lists: LiveLists) -> int:
        with self._keys() as keys:
            return keys.erase(users, lists)

    def variables_for(self, connection: Connection) -> dict[str, str]:
        extras = connection.extra_dejson
        login = f"{quote(connection.login or '', '')}:{quote(connection.password or '', '')}@"
        # In a connection that was given as a URI, every extra is text.
        has_tls = str(extras.get("ssl")).lower() == "true" or connection.conn_type == "rediss"
        tls = {key: x for key, x in extras.items() if key.startswith("ssl_") and x is not None}
        scheme, options = ("rediss", urlencode(tls)) if has_tls else ("redis", "")
        server = f"{connection.host}:{connection.port or 6379}"
        database = extras.get("db") or connection.schema or 0
        return {self.url_env: f"{scheme}://{login.removeprefix(':@')}{server}/{database}?{options}"}

    @contextmanager
    def _keys(self) -> Iterator[PipelineKeys]:
        keys = PipelineKeys(self._address(), self.prefix)
        try:
            with keys.client:
                yield keys
        except redis.RedisError as error:
            cause = str(error).rpartition("caused error: ")[2].strip("(',). ")
            raise TargetError(cause, _is_permanent(error)) from None

    def _address(self) -> str:
        address = self.address_from(self.url_env)
        # The parser's own messages quote pieces of the address, which may be of the password.
        with suppress(ValueError, TypeError, redis.RedisError):
            # This connects to nothing yet, but refuses an option that it does not know.
            redis.ConnectionPool.from_url(address).make_connection()
            if "@" not in "".join(urlsplit(address)[2:]):
                return address
        raise InputError(
            f"{self.url_env} is not of the form redis://user:password@host:6379/0, with any @, /, "
            "#, ? or % in the password percent-encoded, and only options that redis-py knows."
        )


def _is_permanent(error: redis.RedisError) -> bool:
    if isinstance(error, redis.ResponseError):
        return not re.search(TEMPORARY_ERRORS, str(error))
    return isinstance(error, redis.AuthenticationError) or "CERTIFICATE_VERIFY_FAILED" in str(error)


class PipelineKeys:
    """The keys that one pipeline has in Redis."""

    def __init__(self, address: str, prefix: str) -> None:
        self.address, self.prefix, self.client = address, prefix, _connect(address)
        # A hash that says whose lists are live, which version they are, and which shelves.
        self.state_key = f"{prefix}:live"
        # The set of all drafts' keys, by which the drafts of a killed run are found.
        self.drafts_key = f"{prefix}:drafts"

    def lists_key(self, shelf: str) -> str:
        return f"{self.prefix}:lists" if shelf == MAIN else f"{self.prefix}:lists:{shelf}"

    def read_state(self) -> dict[str, str]:
        return self.client.hgetall(self.state_key)  # type: ignore[return-value]

    def deliver(self, lists: LiveLists) -> None:
        for tries in itertools.count():
            # The state is read first, so that lists from before an erasure are never swapped in.
            state, lists = self.read_state(), lists.latest()
            self.require_own(lists)
            if self.holds(lists, state):
                self._drop_drafts()
                return
            if tries == MAX_TRIES:
                break
            if GENERATION_FIELD not in state:
                state = self._begin_generation()
                self.require_own(lists)
            stem = f"{self.prefix}:draft:{lists.version}:{state.get(GENERATION_FIELD)}"
            drafts = {shelf: f"{stem}:{shelf}" for shelf in lists.columns}
            self._drop_drafts(sparing=drafts.values())
            try:
                sizes = self._write_drafts(lists, drafts)
                with suppress(redis.WatchError):
                    self._swap_in(lists, state, drafts, sizes)
            except BaseException:
                # Half a draft may have filled the memory that the site needs.
                with suppress(redis.RedisError):
                    self._drop_drafts()
                raise
        self._drop_drafts()
        raise TargetError(
            f"the new lists were evicted or changed {MAX_TRIES} times while they were written. "
            "Redis needs room for two versions"
        )

    def holds(self, lists: LiveLists, state: dict[str, str]) -> bool:
        """Whether the state names this version, and each hash has as many fields as it should."""
        # Each hash has one more field, for the visitors.
        return state.get("version") == lists.version and all(
            self.client.hlen(self.lists_key(shelf)) == sum(map(_count_lists, files.parts())) + 1
            for shelf, files in lists.files.items()
        )

    def erase(self, users: Sequence[str], lists: LiveLists) -> int:
        state = self.read_state()
        if state.get("pipeline", lists.pipeline) != lists.pipeline:
            return 0
        self._require_ownership(lists, state)
        # From here on, no delivery that is under way can swap its drafts in.
        self.client.hdel(self.state_key, GENERATION_FIELD)
        self._drop_drafts()
        state, removed = self.read_state(), 0
        shelves = _shelves_in(state, "for_users")
        if "version" not in state:
            for_users = filter(lists.is_for_users, lists.columns)
            shelves = {shelf for shelf in for_users if self._is_orphaned(shelf, state)}
        for key in map(self.lists_key, shelves):
            values: Any = self.client.hmget(key, list(users))
            self.client.hdel(key, *users)
            removed += sum(len(json.loads(value)["items"]) for value in values if value)
        return removed

    def require_own(self, planned: PlannedLists) -> None:
        """Raises if the keys are another pipeline's, another program's or another home's."""
        state = self.read_state()
        if state.get("pipeline", planned.pipeline) != planned.pipeline:
            raise InputError(
                f"delivery.prefix: {self.prefix} belongs to {state['pipeline']}; name another."
            )
        for shelf in planned.columns.keys() - _shelves_in(state, "shelves"):
            key = self.lists_key(shelf)
            if self.client.exists(key) and not self._is_orphaned(shelf, state):
                raise InputError(
                    f"delivery.prefix: this pipeline did not write {key}; name another."
                )
        self._require_ownership(planned, state)

    def rehearse(self) -> None:
        """Runs the commands of a delivery, to find a missing right. It leaves nothing behind."""
        with self.client.pipeline() as rehearsal:
            rehearsal.watch(key := f"{self.prefix}:rehearsal:{uuid.uuid4().hex}")
            rehearsal.multi()
            rehearsal.hset(key, "", "")
            rehearsal.rename(key, key)
            rehearsal.srem(self.drafts_key, key)
            rehearsal.unlink(key)
            rehearsal.execute()

    def _require_ownership(self, planned: PlannedLists, state: dict[str, str]) -> None:
        if "version" in state:
            planned.require_ownership(f"Redis's {self.lists_key(MAIN)}", state["version"])

    def _is_orphaned(self, shelf: str, state: dict[str, str]) -> bool:
        """Whether a delivery wrote this shelf's hash, and the state that said so is gone."""
        key = self.lists_key(shelf)
        if "version" in state or self.client.type(key) != "hash":
            return False
        return str(self.client.hget(key, VISITORS_FIELD)).startswith('{"items":[')

    def _begin_generation(self) -> dict[str, str]:
        """Gives the state a generation, unless another delivery just has, and returns the state."""
        # The drafts of a killed run may be the reason why Redis takes no writes.
        self._drop_drafts()
        with self.client.pipeline() as transaction:
            transaction.hsetnx(self.state_key, GENERATION_FIELD, uuid.uuid4().hex[:8])
            transaction.hgetall(self.state_key)
            state: dict[str, str] = transaction.execute()[1]
        return state

    def _write_drafts(self, lists: LiveLists, drafts: dict[str, str]) -> dict[str, int]:
        """Writes each shelf to its draft, and returns how many fields each draft must now have."""
        tasks = [
            (drafts[shelf], part) for shelf, files in lists.files.items() for part in files.parts()
        ]
        counts = lists.workers.map(partial(_write_part, self.address, self.drafts_key), tasks)
        if errors := [count for count in counts if isinstance(count, redis.RedisError)]:
            raise errors[0]
        # Every hash has the visitors' field, since Redis cannot hold an empty hash.
        sizes = dict.fromkeys(drafts.values(), 1)
        for (draft, _), count in zip(tasks, counts, strict=True):
            sizes[draft] += count
        for shelf, draft in drafts.items():
            visitors = lists.visitors(shelf)
            items = [] if visitors is None else visitors["item"].to_pylist()
            value = json.dumps({"items": items}, separators=(",", ":"))
            _add_fields(self.client, self.drafts_key, draft, [VISITORS_FIELD, value])
        return sizes

    def _swap_in(
        self,
        lists: LiveLists,
        state: dict[str, str],
        drafts: dict[str, str],
        sizes: dict[str, int],
    ) -> None:
        """Makes the drafts live, if they are complete and nothing has changed since `state`."""
        new_state: dict[Any, str] = {
            "pipeline": lists.pipeline,
            "version": lists.version,
            "date": str(lists.date),
            "shelves": ",".join(lists.columns),
            "for_users": ",".join(filter(lists.is_for_users, lists.columns)),
        }
        with self.client.pipeline() as transaction:
            transaction.watch(self.state_key, *drafts.values())
            are_complete = all(transaction.hlen(draft) == size for draft, size in sizes.items())
            is_current = self.read_state() == state and lists.latest().version == lists.version
            if not (are_complete and is_current):
                return
            transaction.multi()
            # RENAME alone would keep all readers waiting while it frees the old hash.
            transaction.unlink(*map(self.lists_key, _shelves_in(state, "shelves") | drafts.keys()))
            for shelf, draft in drafts.items():
                transaction.rename(draft, self.lists_key(shelf))
            transaction.hset(self.state_key, mapping=new_state)
            transaction.execute()

    def _drop_drafts(self, sparing: Collection[str] = ()) -> None:
        drafts: set[str] = self.client.smembers(self.drafts_key)  # type: ignore[assignment]
        if stale := drafts - set(sparing):
            # This is no transaction, which Redis refuses while it is over `maxmemory`. The second
            # UNLINK is for a writer that added to a draft between the other two commands.
            self.client.unlink(*stale)
            self.client.srem(self.drafts_key, *stale)
            self.client.unlink(*stale)


def _connect(address: str) -> redis.Redis:
    return redis.Redis.from_url(
        address,
        decode_responses=True,
        socket_timeout=30,
        socket_connect_timeout=10,
        retry=redis.retry.Retry(redis.backoff.NoBackoff(), 1),
    )


def _shelves_in(state: dict[str, str], field: str) -> set[str]:
    """Returns the shelves that a field of the state lists. The main lists have the empty name."""
    return set(state[field].split(",")) if field in state else set()


def _write_part(
    address: str, drafts_key: str, task: tuple[str, Location]
) -> int | redis.RedisError:
    """Adds one Parquet file's lists to a draft, and counts them. This runs on an executor.

    An error is returned and not raised, so that Spark does not wrap it in a stack trace.
    """
    (draft, part), count = task, 0
    try:
        with _connect(address) as client:
            for fields in hash_fields(part):
                _add_fields(client, drafts_key, draft, fields)
                count += len(fields) // 2
    except redis.RedisError as error:
        return type(error)(str(error))
    return count


def _add_fields(
    client: redis.Redis, drafts_key: str, draft: str, fields: Sequence[str | bytes]
) -> None:
    """Adds fields to a draft. `fields` has each one's name, followed by its value."""
    with client.pipeline(transaction=False) as commands:
        # The draft is listed before, in case this run is killed, and after, in case another
        # delivery drops it meanwhile.
        commands.sadd(drafts_key, draft)
        for start in range(0, len(fields), 2 * LISTS_PER_COMMAND):
            commands.execute_command("HSET", draft, *fields[start : start + 2 * LISTS_PER_COMMAND])
        commands.sadd(drafts_key, draft)
        commands.execute()


def hash_fields(part: Location) -> Iterator[list[bytes]]:
    """Yields the lists of a Parquet file in batches, as each one's key followed by its JSON."""
    from evenhand.publish.reading import json_values

    for rows in _batches_of_whole_lists(part):
        starts = _list_starts(rows[0])
        offsets = pa.array(np.append(starts, len(rows)), pa.int32())
        pieces: list[str | pa.Array] = []
        for column in (name for name in JSON_ARRAYS if name in rows.schema.names):
            elements = pa.ListArray.from_arrays(offsets, json_values(rows[column]))
            opening = "]," if pieces else "{"
            pieces += [f'{opening}"{JSON_ARRAYS[column]}":[', pc.binary_join(elements, ",")]
        values = pc.binary_join_element_wise(*pieces, "]}", "")
        pairs = [rows[0].take(starts).cast(pa.binary()), values.cast(pa.binary())]
        yield np.column_stack([x.to_numpy(zero_copy_only=False) for x in pairs]).ravel().tolist()


def _batches_of_whole_lists(part: Location) -> Iterator[pa.RecordBatch]:
    """Yields a Parquet file's rows in batches that cut no list in two."""
    unfinished: list[pa.RecordBatch] = []
    with pq.ParquetFile(part.path, filesystem=part.file_system, read_dictionary=["item"]) as file:
        key, *others = file.schema_arrow.names
        columns = [key, *(name for name in others if name in JSON_ARRAYS)]
        for batch in file.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
            rows = pa.concat_batches([*unfinished, batch])
            if last_start := _list_starts(rows[0])[-1]:
                yield rows[:last_start]
            unfinished = [rows[last_start:]]
    yield from unfinished


def _list_starts(keys: pa.Array) -> np.ndarray:
    """Returns the first row of each list."""
    changes = pc.not_equal(keys[1:], keys[:-1]).to_numpy(zero_copy_only=False)
    return np.append(0, np.flatnonzero(changes) + 1)


def _count_lists(part: Location) -> int:
    ranks = part.read_table(columns=["rank"])["rank"]
    return int(pc.sum(pc.equal(ranks, 1), min_count=0).as_py())
