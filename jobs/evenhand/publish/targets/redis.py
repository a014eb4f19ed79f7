"""Keeps a Redis hash for each shelf equal to the live lists."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote, urlencode, urlsplit

from pydantic import Field

from evenhand.config.delivery import Target
from evenhand.errors import EvenhandError, InputError
from evenhand.publish.targets.delivery import ignoring_outages
from evenhand.settings import Variable

if TYPE_CHECKING:
    from airflow.sdk import Connection

    from evenhand.publish.targets.redis_hashes import Hashes
    from evenhand.publish.versions import Version, VersionStore
    from evenhand.recommend.shelves import Shelf
    from evenhand.spark.tasks import Workers

# Replies that Redis stops giving by itself. Any other error that it replies with is a refusal.
PASSING_REPLIES = r"maxmemory|BUSY|MASTERDOWN|MISCONF|NOREPLICAS|TRYAGAIN|is down"


class Redis(Target):
    title = "Redis"
    library = "redis"

    type: Literal["redis"] = "redis"
    # Every key begins with it. Colons are for the keys' own parts.
    prefix: str = Field(pattern=r"^[^\s:]+(:[^\s:]+)*$", max_length=200)
    url_env: Variable = "EVENHAND_REDIS_URL"

    def require_usable(
        self,
        store: VersionStore,
        take_over: bool = False,
        shelves: Mapping[str, Shelf] | None = None,
        has_reasons: bool = False,
    ) -> None:
        with ignoring_outages(), self._hashes("cannot be used") as hashes:
            hashes.require_usable(store, take_over, shelves or {})

    def holds(self, store: VersionStore, version: Version) -> bool:
        with self._hashes("cannot be read") as hashes:
            return hashes.is_whole(hashes.held(), version)

    def deliver(
        self, store: VersionStore, take_over: bool = False, workers: Workers | None = None
    ) -> None:
        from evenhand.spark.tasks import Workers

        failure = "did not take the lists, so it stays as it was until this is run again"
        with self._hashes(failure) as hashes:
            hashes.follow(store, take_over, workers or Workers(None))

    def erase(self, store: VersionStore, users: Sequence[str]) -> int:
        with self._hashes("was not cleaned") as hashes:
            return hashes.erase(store, users)

    def variables_for(self, connection: Connection) -> dict[str, str]:
        extras = connection.extra_dejson
        login = f"{quote(connection.login or '', '')}:{quote(connection.password or '', '')}@"
        # In a connection that was given as a URI, every extra is text.
        has_tls = str(extras.get("ssl")).lower() == "true" or connection.conn_type == "rediss"
        about_tls = {
            key: x for key, x in extras.items() if key.startswith("ssl_") and x is not None
        }
        scheme, options = ("rediss", urlencode(about_tls)) if has_tls else ("redis", "")
        place = f"{connection.host}:{connection.port or 6379}"
        database = extras.get("db") or connection.schema or 0
        return {self.url_env: f"{scheme}://{login.removeprefix(':@')}{place}/{database}?{options}"}

    @contextmanager
    def _hashes(self, failure: str) -> Iterator[Hashes]:
        self.require_extra()
        import redis

        from evenhand.publish.targets.redis_hashes import Hashes

        hashes = Hashes(self._address(), self.prefix)
        try:
            with hashes.client:
                yield hashes
        except redis.RedisError as error:
            is_refusal = (
                not re.search(PASSING_REPLIES, str(error))
                if isinstance(error, redis.ResponseError)
                else isinstance(error, redis.AuthenticationError)
                or "CERTIFICATE_VERIFY_FAILED" in str(error)
            )
            cause = str(error).rpartition("caused error: ")[2].strip("(',). ")
            raise (InputError if is_refusal else EvenhandError)(
                f"Redis ({self.url_env}) {failure}: {cause}."
            ) from None

    def _address(self) -> str:
        import redis

        if not (address := os.environ.get(self.url_env, "").strip()):
            raise InputError(f"delivery needs Redis's address in the variable {self.url_env}.")
        # The parser's complaints quote pieces of the address, which may be pieces of the password.
        with suppress(ValueError, TypeError, redis.RedisError):
            # This connects to nothing yet, but refuses an option that it does not know.
            redis.ConnectionPool.from_url(address).make_connection()
            if "@" not in "".join(urlsplit(address)[2:]):
                return address
        raise InputError(
            f"{self.url_env} is not of the form redis://user:password@host:6379/0, with any @, /, "
            "#, ? or % in the password percent-encoded, and only options that redis-py knows."
        )
