"""Keeps one Delta table equal to the live lists, those of the shelves too."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from evenhand.config.delivery import Target
from evenhand.errors import EvenhandError, InputError
from evenhand.ingest.settings import Address
from evenhand.publish.targets.delivery import ignoring_outages

if TYPE_CHECKING:
    from evenhand.publish.targets.delta_table import Lists
    from evenhand.publish.versions import Version, VersionStore
    from evenhand.recommend.shelves import Shelf
    from evenhand.spark.tasks import Workers

# What the column `shelf` has for the main lists.
MAIN_SHELF = "main"
# The library deltalake panics on a path with one of these, or cannot read back what it wrote there.
UNUSABLE_IN_PATH = r"%[0-9A-Fa-f]{2}|[\[\]|\\]"
REFUSALS = (
    r"(?i)permission denied|access[ _]?denied|read-only|not a directory|no_?such_?bucket|"
    r"InvalidAccessKeyId|SignatureDoesNotMatch"
)


class Delta(Target):
    title = "Delta"
    library = "deltalake"

    type: Literal["delta"] = "delta"
    path: Address

    def check_shelves(self, shelves: Mapping[str, Shelf]) -> None:
        if MAIN_SHELF in shelves:
            raise ValueError(f"shelves.{MAIN_SHELF}: in Delta, the main list has that name")

    def require_usable(
        self,
        store: VersionStore,
        take_over: bool = False,
        shelves: Mapping[str, Shelf] | None = None,
        has_reasons: bool = False,
    ) -> None:
        with ignoring_outages(), self._lists("cannot be used") as lists:
            lists.require_usable(store, take_over)

    def holds(self, store: VersionStore, version: Version) -> bool:
        with self._lists("cannot be read") as lists:
            return lists.holds(version)

    def deliver(
        self, store: VersionStore, take_over: bool = False, workers: Workers | None = None
    ) -> None:
        failure = "did not take the lists, so it stays as it was until this is run again"
        with self._lists(failure) as lists:
            lists.follow(store, take_over)

    def erase(self, store: VersionStore, users: Sequence[str]) -> int:
        with self._lists("was not cleaned") as lists:
            return lists.erase(store, users)

    @contextmanager
    def _lists(self, failure: str) -> Iterator[Lists]:
        self.require_extra()
        from evenhand.publish.targets.delta_table import Lists
        from evenhand.storage import Location

        folder = Location.of(self.path)
        address = str(Path(folder.path).resolve()) if folder.is_local else folder.address
        if found := re.search(UNUSABLE_IN_PATH, address):
            raise InputError(
                f"delivery.path: a Delta table cannot be kept at {address}, because of the "
                f"{found[0]} in that path. Name a path without it."
            )
        try:
            yield Lists(folder)
        except EvenhandError:
            raise
        except Exception as error:
            # deltalake raises its own errors, Arrow's, the system's and plain `Exception`.
            cause = " ".join(re.sub(r"\x1b\[\d+m|↳", "", str(error)).split())[:300].rstrip(".")
            is_refusal = re.search(REFUSALS, cause)
            raise (InputError if is_refusal else EvenhandError)(
                f"The Delta table {self.path} {failure}: {cause}."
            ) from None
