"""Keeps one Delta table equal to the live lists, those of the shelves too."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

from evenhand.config.delivery import Target, ignoring_outages
from evenhand.config.origin import Address
from evenhand.errors import EvenhandError, InputError

if TYPE_CHECKING:
    from evenhand.config.shelves import Shelf
    from evenhand.delivery.delta_table import Lists
    from evenhand.spark.workers import Workers
    from evenhand.store.versions import Store

# What the column `shelf` has for the main lists.
MAIN_SHELF = "main"


class Delta(Target):
    title = "Delta"
    library = "deltalake"

    type: Literal["delta"] = "delta"
    path: Address

    def check_shelves(self, shelves: Mapping[str, Shelf]) -> None:
        if MAIN_SHELF in shelves:
            raise ValueError(f"shelves.{MAIN_SHELF}: in Delta, the main list has that name")

    def require_usable(
        self, store: Store, take_over: bool = False, shelves: Mapping[str, Shelf] | None = None
    ) -> None:
        with ignoring_outages(), self._lists("cannot be used") as lists:
            lists.require_usable(store, take_over)

    def deliver(
        self, store: Store, take_over: bool = False, workers: Workers | None = None
    ) -> None:
        failure = "did not take the lists, so it stays as it was until this is run again"
        with self._lists(failure) as lists:
            lists.follow(store, take_over)

    def erase(self, store: Store, users: Sequence[str]) -> int:
        with self._lists("was not cleaned") as lists:
            return lists.erase(store, users)

    @contextmanager
    def _lists(self, failure: str) -> Iterator[Lists]:
        self.require_extra()
        from deltalake.exceptions import DeltaError

        from evenhand.delivery.delta_table import Lists
        from evenhand.storage import Location

        try:
            yield Lists(Location.of(self.path))
        except (DeltaError, OSError) as error:
            cause = " ".join(re.sub(r"\x1b\[\d+m|↳", "", str(error)).split())[:300].rstrip(".")
            is_refusal = re.search(r"(?i)permission denied|access ?denied|read-only", cause)
            raise (InputError if is_refusal else EvenhandError)(
                f"The Delta table {self.path} {failure}: {cause}."
            ) from None
