"""Calls a delivery target on behalf of publishing, and does what all targets have in common.

That is reading the live lists, telling which home owns the target, repeating a delivery that was
overtaken, and wording errors. A refusal becomes an `InputError`, and an outage an `EvenhandError`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec

import pyarrow as pa

from evenhand import own_code
from evenhand.config.delivery import TargetSettings
from evenhand.errors import EvenhandError, InputError
from evenhand.ingest.erased import ErasedUsers
from evenhand.publish.files import PUBLISHED_SCHEMA, ListFiles
from evenhand.publish.ownership import other_home_error, owned_versions
from evenhand.publish.targets.base import LiveLists, PlannedLists, Target, TargetError
from evenhand.publish.versions import VersionStore
from evenhand.recommend.shelves import USER, Shelf, with_main
from evenhand.spark.tasks import Workers


def require_usable_target(
    settings: TargetSettings,
    store: VersionStore,
    take_over: bool = False,
    shelves: Mapping[str, Shelf] | None = None,
    has_reasons: bool = False,
) -> None:
    """Raises if the target would refuse the pipeline's lists. An outage raises nothing.

    Args:
        settings: The pipeline's `delivery`.
        store: The pipeline's versions.
        take_over: Whether the target may be taken from another home.
        shelves: The pipeline's shelves, by name.
        has_reasons: Whether the lists for users will have the column `because`.
    """
    provider = _ListsProvider(store, take_over)
    with ignoring_outages(), _calling(settings, "cannot be used") as target:
        provider.require_assumed_ownership(target)
        target.check(provider.planned(shelves or {}, has_reasons))


def holds_live_lists(settings: TargetSettings, store: VersionStore) -> bool | None:
    """Says whether the target has all of the live lists, or returns None if it cannot tell."""
    with _calling(settings, "cannot be read") as target:
        holds = target.holds(_ListsProvider(store).live())
        return None if holds is None else bool(holds)


def deliver_live_lists(
    settings: TargetSettings,
    store: VersionStore,
    take_over: bool = False,
    workers: Workers | None = None,
) -> None:
    """Makes the target hold the live lists. `workers` may share the writing."""
    provider, failure = _ListsProvider(store, take_over, workers), "did not take the lists"
    if not settings.is_own_code:
        failure += ", so it stays as it was until this is run again"
    with _calling(settings, failure) as target:
        provider.require_assumed_ownership(target)
        for lists in provider.until_current():
            target.deliver(lists)


def erase_from_target(settings: TargetSettings, store: VersionStore, users: Sequence[str]) -> int:
    """Removes users from the target, once the versions are clean, and counts their rows."""

    def refuse(target_name: str, version: str | None) -> EvenhandError:
        return EvenhandError(f"{target_name} is another home's; erase from there.")

    provider = _ListsProvider(store, refuse=refuse)
    with _calling(settings, "was not cleaned") as target:
        if store.live() is None:
            # This home has delivered nothing, but the user should hear if another home has.
            target.check(provider.planned({}, has_reasons=False))
            return 0
        provider.require_assumed_ownership(target)
        return sum(target.erase(users, lists) or 0 for lists in provider.until_current())


@contextmanager
def ignoring_outages() -> Iterator[None]:
    """Lets only refusals through. A service that is down may be back when the lists are ready."""
    try:
        yield
    except InputError:
        raise
    except EvenhandError:
        return


@dataclass(frozen=True)
class _ListsProvider:
    """Makes what a target is given from the pipeline's versions, which the target never sees."""

    store: VersionStore
    take_over: bool = False
    workers: Workers | None = None
    # Makes the error for a target that holds another home's version.
    refuse: Callable[[str, str | None], EvenhandError] = other_home_error

    def planned(self, shelves: Mapping[str, Shelf], has_reasons: bool) -> PlannedLists:
        columns = {}
        for name, shelf in with_main(shelves).items():
            columns[name] = [shelf.key_column, *PUBLISHED_SCHEMA.names[1:]]
            if has_reasons and shelf.key_column == USER:
                columns[name].append("because")
        return PlannedLists(self.store.root.name, columns, self.require_ownership)

    def live(self) -> LiveLists:
        version = self.store.require_published()
        shelves = version.files.all_lists()
        return LiveLists(
            pipeline=self.store.root.name,
            columns=_LazyColumns(shelves),
            require_ownership=self.require_ownership,
            version=version.name,
            date=version.date,
            files=shelves,
            workers=self.workers or Workers(None),
            latest=self.live,
            erased_users=self.erased_users,
        )

    def until_current(self) -> Iterator[LiveLists]:
        """Yields the live lists, and again whenever they changed while the caller wrote them.

        So of two deliveries at once, the one that ends last leaves the newest lists.
        """
        written = None
        while (current := (self.store.require_published().name, self.erased_users())) != written:
            lists = self.live()
            yield lists
            written = lists.version, current[1]

    def erased_users(self) -> ErasedUsers:
        return ErasedUsers.read(self.store.root)

    def require_ownership(self, target_name: str, version: str | None) -> None:
        if not self.take_over and version not in owned_versions(self.store):
            raise self.refuse(target_name, version)

    def require_assumed_ownership(self, target: Target) -> None:
        """Checks who owns the live version, for a target that does not record which it holds."""
        if not target.checks_ownership and (live := self.store.live()):
            self.require_ownership(target.title, live.name)


class _LazyColumns(Mapping[str, Sequence[str]]):
    """Reads a shelf's column names on first use, so that erasing does not need readable files."""

    def __init__(self, shelves: Mapping[str, ListFiles]) -> None:
        self._shelves = shelves
        self._columns: dict[str, list[str]] = {}

    def __getitem__(self, shelf: str) -> list[str]:
        if shelf not in self._columns:
            self._columns[shelf] = self._shelves[shelf].schema().names
        return self._columns[shelf]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shelves)

    def __len__(self) -> int:
        return len(self._shelves)


@contextmanager
def _calling(target: TargetSettings, failure: str) -> Iterator[Target]:
    """Turns the target's errors in the block into a message that has the words `failure`."""
    # `config` lies below this package, so it can declare only the base class of a target.
    assert isinstance(target, Target)
    if target.library and find_spec(target.library) is None:
        raise InputError(
            f"{target.title} needs an extra: in Evenhand's folder, run "
            f"`pip install '.[{target.type}]'`."
        )
    with own_code.locating_errors(type(target)) if target.is_own_code else nullcontext():
        try:
            yield target
        except (TargetError, OSError) as error:
            is_permanent = isinstance(error, TargetError) and error.is_permanent
            message = f"{target.title_with_address} {failure}: {str(error).rstrip('.')}."
            raise (InputError if is_permanent else EvenhandError)(message) from None
        except pa.ArrowInvalid as error:
            if target.is_own_code:
                raise
            # Callers carry on after an outage, so the next night can replace the damaged version.
            raise EvenhandError(
                f"{target.title_with_address} {failure}: a file of the live version is damaged "
                f"({str(error).rstrip('.')})."
            ) from None
