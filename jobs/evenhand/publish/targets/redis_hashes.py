"""The keys that one pipeline has in Redis.

New lists are written to drafts beside the live hashes, and one transaction renames them all. A
draft is named for what it holds, so two deliveries at once write the same fields, and need no lock.
"""

import itertools
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from evenhand.errors import EvenhandError, InputError
from evenhand.publish.ownership import other_home_error, owned_versions
from evenhand.publish.targets.counts import count_lists
from evenhand.publish.targets.redis_values import VISITORS, count_entries, fields_of, visitors_value
from evenhand.publish.versions import Version, VersionStore
from evenhand.recommend.shelves import MAIN
from evenhand.spark.tasks import Workers
from evenhand.storage import Location

# Redis serves nobody else during a command, and this many lists take it about a millisecond.
LISTS_PER_COMMAND = 1_000
# A delivery starts again when another, a rollback or an erasure has come in between.
TRIES = 5
TIMEOUT_SECONDS = 30
# A field of the state with a random value, which is part of each draft's name. An erasure deletes
# it, as a Redis that is over `maxmemory` takes no other write, and so outdates all drafts.
GENERATION = "generation"


@dataclass(frozen=True)
class Hashes:
    address: str
    prefix: str

    @cached_property
    def client(self) -> redis.Redis:
        return _connect(self.address)

    @property
    def state(self) -> str:
        """The key of a hash that says whose lists are live, and which."""
        return f"{self.prefix}:live"

    @property
    def drafts(self) -> str:
        """The key of the set of the drafts' keys, by which those of a killed run are found."""
        return f"{self.prefix}:drafts"

    def key(self, shelf: str) -> str:
        return f"{self.prefix}:lists" if shelf == MAIN else f"{self.prefix}:lists:{shelf}"

    def held(self) -> dict[str, str]:
        return self.client.hgetall(self.state)  # type: ignore[return-value]

    def require_usable(
        self, store: VersionStore, take_over: bool, shelves: Collection[str]
    ) -> None:
        self._require_own(store, take_over, shelves)
        # This leaves nothing behind, but is refused to a user who lacks a right that is needed.
        with self.client.pipeline() as rehearsal:
            rehearsal.watch(key := f"{self.prefix}:rehearsal:{uuid.uuid4().hex}")
            rehearsal.multi()
            rehearsal.hset(key, "", "")
            rehearsal.rename(key, key)
            rehearsal.srem(self.drafts, key)
            rehearsal.unlink(key)
            rehearsal.execute()

    def _require_own(self, store: VersionStore, take_over: bool, shelves: Collection[str]) -> None:
        held = self.held()
        if held.get("pipeline", store.root.name) != store.root.name:
            raise InputError(
                f"delivery.prefix: {self.prefix} belongs to {held['pipeline']}; name another."
            )
        for shelf in {MAIN, *shelves} - _named(held, "shelves"):
            if self.client.exists(self.key(shelf)) and not self._has_lost_state(held, shelf):
                raise InputError(
                    f"delivery.prefix: this pipeline did not write {self.key(shelf)}; name another."
                )
        if "version" in held and not take_over and held["version"] not in owned_versions(store):
            raise other_home_error(f"Redis's {self.key(MAIN)}", held["version"])

    def _has_lost_state(self, held: dict[str, str], shelf: str) -> bool:
        """Whether a delivery wrote this shelf's hash, and the key that said so is gone."""
        if "version" in held or self.client.type(self.key(shelf)) != "hash":
            return False
        return str(self.client.hget(self.key(shelf), VISITORS)).startswith('{"items":[')

    def follow(self, store: VersionStore, take_over: bool, workers: Workers) -> None:
        """Makes the live hashes those of the live version."""
        for tries in itertools.count():
            # In this order, so that lists which were read before an erasure are never renamed.
            held, live = self.held(), store.require_published()
            self._require_own(store, take_over, live.files.all_lists())
            if self.is_whole(held, live):
                self._drop_drafts()
                return
            if tries == TRIES:
                break
            if GENERATION not in held:
                held = self._begin_generation()
                self._require_own(store, take_over, live.files.all_lists())
            name = f"{self.prefix}:draft:{live.name}:{held.get(GENERATION)}"
            drafts = {shelf: f"{name}:{shelf}" for shelf in live.files.all_lists()}
            self._drop_drafts(sparing=drafts.values())
            try:
                sizes = self._write(live, drafts, workers)
                with suppress(redis.WatchError):
                    self._rename(store, live, held, drafts, sizes)
            except BaseException:
                # Half a draft may have filled the memory that the site needs.
                with suppress(redis.RedisError):
                    self._drop_drafts()
                raise
        self._drop_drafts()
        raise EvenhandError(
            f"Redis stays as it was: the new lists under {self.prefix} were evicted or changed "
            f"{TRIES} times while they were written. It needs room for two versions."
        )

    def erase(self, store: VersionStore, users: Sequence[str]) -> int:
        held = self.held()
        if held.get("pipeline", store.root.name) != store.root.name:
            return 0
        if "version" in held and held["version"] not in owned_versions(store):
            raise EvenhandError(f"{self.key(MAIN)} is another home's; erase from there.")
        # From here on, no delivery that is under way can rename its drafts.
        self.client.hdel(self.state, GENERATION)
        self._drop_drafts()
        held, entries = self.held(), 0
        shelves = _named(held, "for_users")
        if "version" not in held and (live := store.live()):
            for_users = (x for x, files in live.files.all_lists().items() if files.is_for_users())
            shelves = {shelf for shelf in for_users if self._has_lost_state(held, shelf)}
        for shelf in shelves:
            values: Any = self.client.hmget(self.key(shelf), list(users))
            self.client.hdel(self.key(shelf), *users)
            entries += sum(map(count_entries, filter(None, values)))
        return entries

    def is_whole(self, held: dict[str, str], version: Version) -> bool:
        # Each hash has one field for the visitors.
        return held.get("version") == version.name and all(
            self.client.hlen(self.key(shelf)) == count_lists(files) + 1
            for shelf, files in version.files.all_lists().items()
        )

    def _begin_generation(self) -> dict[str, str]:
        """Gives the state a generation, unless another delivery just has, and returns it."""
        # What a killed run left may be the reason why Redis takes no writes.
        self._drop_drafts()
        with self.client.pipeline() as both:
            both.hsetnx(self.state, GENERATION, uuid.uuid4().hex[:8])
            both.hgetall(self.state)
            held: dict[str, str] = both.execute()[1]
        return held

    def _write(self, live: Version, drafts: dict[str, str], workers: Workers) -> dict[str, int]:
        """Writes the lists to the drafts, and returns how many fields each must now have."""
        lists = live.files.all_lists()
        tasks = [(drafts[shelf], part) for shelf, files in lists.items() for part in files.parts()]
        written = workers.map(partial(_write_part, self.address, self.drafts), tasks)
        if errors := [found for found in written if isinstance(found, redis.RedisError)]:
            raise errors[0]
        # Every hash has the visitors' field, since Redis cannot hold an empty one.
        sizes = dict.fromkeys(drafts.values(), 1)
        for (draft, _), count in zip(tasks, written, strict=True):
            sizes[draft] += count
        for shelf, files in lists.items():
            _add(self.client, self.drafts, drafts[shelf], [VISITORS, visitors_value(files)])
        return sizes

    def _rename(
        self,
        store: VersionStore,
        live: Version,
        held: dict[str, str],
        drafts: dict[str, str],
        sizes: dict[str, int],
    ) -> None:
        """Makes the drafts live, if they are whole and all is as when they were begun."""
        lists = live.files.all_lists()
        state: dict[Any, str] = {
            "pipeline": store.root.name,
            "version": live.name,
            "date": str(live.date),
            "shelves": ",".join(lists),
            "for_users": ",".join(x for x, files in lists.items() if files.is_for_users()),
        }
        with self.client.pipeline() as change:
            change.watch(self.state, *drafts.values())
            are_whole = all(change.hlen(draft) == size for draft, size in sizes.items())
            if not are_whole or self.held() != held or store.require_published().name != live.name:
                return
            change.multi()
            # RENAME alone would keep all readers waiting while it frees the old hash.
            change.unlink(*map(self.key, _named(held, "shelves") | drafts.keys()))
            for shelf, draft in drafts.items():
                change.rename(draft, self.key(shelf))
            change.hset(self.state, mapping=state)
            change.execute()

    def _drop_drafts(self, sparing: Collection[str] = ()) -> None:
        found: set[str] = self.client.smembers(self.drafts)  # type: ignore[assignment]
        if stale := found - set(sparing):
            # Not in a transaction, which Redis refuses while it is over `maxmemory`. The second
            # UNLINK is for a writer that added to a draft between the other two commands.
            self.client.unlink(*stale)
            self.client.srem(self.drafts, *stale)
            self.client.unlink(*stale)


def _connect(address: str) -> redis.Redis:
    return redis.Redis.from_url(
        address,
        decode_responses=True,
        socket_timeout=TIMEOUT_SECONDS,
        socket_connect_timeout=10,
        retry=Retry(NoBackoff(), 1),
    )


def _named(held: dict[str, str], field: str) -> set[str]:
    """The shelves in a field of the state. The main lists' name is the empty one."""
    return set(held[field].split(",")) if field in held else set()


def _write_part(address: str, drafts: str, task: tuple[str, Location]) -> int | redis.RedisError:
    """Adds one file's lists to a draft, on an executor, and counts them.

    An error is returned and not raised, so that Spark does not wrap it in a stack trace.
    """
    (draft, part), count = task, 0
    try:
        with _connect(address) as client:
            for fields in fields_of(part):
                _add(client, drafts, draft, fields)
                count += len(fields) // 2
    except redis.RedisError as error:
        return type(error)(str(error))
    return count


def _add(client: redis.Redis, drafts: str, draft: str, fields: Sequence[str | bytes]) -> None:
    """Adds fields to a draft. `fields` has each key, followed by its value."""
    with client.pipeline(transaction=False) as commands:
        # Before, for a run that is killed; after, for a delivery that drops the draft meanwhile.
        commands.sadd(drafts, draft)
        for start in range(0, len(fields), 2 * LISTS_PER_COMMAND):
            commands.execute_command("HSET", draft, *fields[start : start + 2 * LISTS_PER_COMMAND])
        commands.sadd(drafts, draft)
        commands.execute()
