"""The gate, which decides whether a run's lists may go live.

It acts twice. Right after ingest, the three `require_` functions stop a run that would be refused
however good its lists were, so that it does not train for nothing. Once the lists exist, `decide`
makes every check. Faults in the lists themselves are counted by `list_checks.py`.
"""

import datetime as dt
import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from evenhand.config.pipeline import Pipeline
from evenhand.errors import GateError, InputError
from evenhand.metrics.list_stats import (
    LAST_STEP,
    METRIC_NAMES,
    POPULAR,
    WORST_GROUP_METRICS,
    ListStats,
    metric_of,
)
from evenhand.publish.manifest import GateVerdict, Manifest, final_metrics
from evenhand.publish.stored_config import (
    DEFINES_METRICS,
    changed_settings,
    is_under,
    redacted_config,
)
from evenhand.publish.versions import Version, VersionStore, what_was_live
from evenhand.recommend.shelves import MAIN, with_main

# What `list_checks.py` counts. A single one refuses the lists.
FAULTS = {
    "unknown": "Unknown item ids",
    "blocked": "Blocked or unavailable items",
    "doubled": "Duplicate items in a list",
    "non_finite": "Items without a finite score",
    "seen": "Items that their user has already had",
    "past_k": "Items past rank k",
}
# Lists that are dated long after their newest event would keep every day in between from going
# live. So `--force` waives a silence only up to this length, which is the gate's default.
MAX_FORCED_SILENT_DAYS = 14
# With fewer tests that have a hit, a shelf's nDCG can halve by chance.
MIN_SHELF_HITS = 50
NDCG = "nDCG"
UNSCALABLE = "a setting such as split or k changed its scale, and the popular items score 0"


def decide(
    store: VersionStore,
    pipeline: Pipeline,
    date: dt.date,
    newest_event: dt.datetime | None,
    stats: Mapping[str, ListStats],
    faults: Mapping[str, Mapping[str, int]],
    force: bool = False,
    broken_guarantees: Sequence[str] = (),
) -> GateVerdict:
    """Makes every check of the gate on a run's finished lists.

    Args:
        store: Holds the earlier versions, which the run is compared with.
        pipeline: The run's settings.
        date: The run's date.
        newest_event: The time of the log's newest event, or None if the log has no times.
        stats: What the run counted and measured, by the shelf's name.
        faults: The counts of `FAULTS`, by the shelf's name.
        force: Whether to waive the failures that can be waived.
        broken_guarantees: Some sentences for each guarantee that the lists break.
    """
    verdict = GateVerdict()
    hard_failures, waivable_failures = list(_describe_faults(faults)), [*broken_guarantees]

    if silence := silence_reason(pipeline, date, newest_event, hard_limit=True):
        hard_failures.append(silence)
    elif silence := silence_reason(pipeline, date, newest_event):
        waivable_failures.append(silence)

    if not stats[MAIN].counts.get("recommendations"):
        hard_failures.append(
            "No user has a list: the rules forbid every item, or each user has seen them all "
            "(see rules.repeats)."
        )

    waivable_failures += _broken_bounds(pipeline, stats)

    if predecessors := store.predecessors(date):
        verdict.compared_with = f"{predecessors[0].date}/{predecessors[0].name}"
    for result in _compare_with_predecessors(pipeline, stats, predecessors):
        match result.outcome:
            case Outcome.PASSED:
                verdict.passed_checks.append(result.check)
            case Outcome.FAILED:
                waivable_failures.append(result.sentence)
            case Outcome.SKIPPED:
                verdict.skipped.append(result.sentence)

    if not force and (rolled_back := _rolled_back_reason(store, date)):
        waivable_failures.append(rolled_back)
    elif withdrawal := store.withdrawal(date):
        verdict.overrides_withdrawal = withdrawal.whole_date_id

    verdict.reasons = hard_failures if force else hard_failures + waivable_failures
    verdict.waived = waivable_failures if force else []
    verdict.can_be_forced = bool(waivable_failures) and not (force or hard_failures)
    return verdict


def _describe_faults(faults: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    for shelf, counts in faults.items():
        where = "" if shelf == MAIN else f", on the shelf {shelf}"
        for fault, description in FAULTS.items():
            if counts.get(fault):
                yield f"{description}{where}: {counts[fault]:,}."


# The run's date


def require_publishable_date(
    store: VersionStore,
    pipeline: Pipeline,
    date: dt.date,
    newest_event: dt.datetime | None,
    force: bool,
) -> None:
    """Raises if `date` is too long after the newest event, or was rolled back and is not forced."""
    if newest_event and (silence := silence_reason(pipeline, date, newest_event, hard_limit=True)):
        raise GateError(
            f"{date} cannot be published, because its lists would keep the days before it "
            f"from going live. {silence} Check that new events reach the log, give --date "
            f"{newest_event.astimezone(pipeline.zone).date()}, or raise that setting."
        )
    if not force and (rolled_back := _rolled_back_reason(store, date)):
        raise GateError(f"{rolled_back} {what_was_live(store)}")


def silence_reason(
    pipeline: Pipeline, date: dt.date, newest_event: dt.datetime | None, hard_limit: bool = False
) -> str | None:
    """Returns a sentence if the log has been silent for too long before `date`, or else None.

    The limit is `gate.max_silent_days`, or with `hard_limit` the one that `--force` cannot waive.
    """
    limit = pipeline.gate.max_silent_days
    if limit is None or newest_event is None:
        return None
    newest_date = newest_event.astimezone(pipeline.zone).date()
    silent_days = (date - newest_date).days
    if silent_days <= (max(limit, MAX_FORCED_SILENT_DAYS) if hard_limit else limit):
        return None
    return (
        f"The newest event, of {newest_date}, is {silent_days} days old, and gate.max_silent_days "
        f"is {limit}."
    )


def _rolled_back_reason(store: VersionStore, date: dt.date) -> str | None:
    """Returns a sentence if the whole date was withdrawn and has not been revived, or else None."""
    withdrawal = store.withdrawal(date)
    if withdrawal is None or withdrawal.whole_date_id is None or store.published_for(date):
        return None
    return f"{date} was rolled back, and only --force revives it."


class RunInput(NamedTuple):
    """What ingest read, for a comparison with the input of a published version."""

    newest_event: dt.datetime | None
    row_counts: Mapping[str, int]
    fingerprint: str
    # A function, since it reads the whole items file and is seldom needed.
    items_fingerprint: Callable[[], str | None]


def require_new_input(
    store: VersionStore, pipeline: Pipeline, date: dt.date, today: dt.date, run_input: RunInput
) -> None:
    """Raises if the log has long been silent, and the run would only repeat published lists.

    This is for a run without `--date`. It takes the date of the newest event, so no other check
    could notice that the log has gone silent.
    """
    version = store.published_for(date)
    silence = silence_reason(pipeline, today, run_input.newest_event)
    if version is None or silence is None or store.is_sync_pending():
        return
    published = version.manifest
    if _has_new_events(run_input, published):
        return
    if changed_settings(published.config, redacted_config(pipeline)):
        return
    # A new items file counts only for a log that was silent when its date first ran, such as a
    # fixed data set. When a log goes silent, the items may well be exported each day as before.
    first_run_date = store.versions(date)[-1].manifest.started.astimezone(pipeline.zone).date()
    was_silent = silence_reason(pipeline, first_run_date, run_input.newest_event)
    if was_silent and run_input.items_fingerprint() != published.items_fingerprint:
        return
    raise GateError(
        f"No event has come since {date} was published. {silence} {what_was_live(store)} "
        f"To make that day's lists again, give --date {date}."
    )


def _has_new_events(run_input: RunInput, published: Manifest) -> bool:
    """Whether the log has another number of usable rows, or as many rows with other contents."""

    def usable_rows(counts: Mapping[str, int]) -> int:
        unused = sum(counts.get(kind, 0) for kind in ("filtered", "rejected", "later"))
        return counts.get("rows", 0) - unused

    if usable_rows(run_input.row_counts) != usable_rows(published.counts):
        return True
    has_changed = run_input.fingerprint != published.input.get("fingerprint")
    return has_changed and run_input.row_counts["rows"] == published.counts.get("rows")


# Floors and ceilings. A shelf's are named like `similar/ndcg`, and `_at_10` may be left out.


def require_known_metrics(pipeline: Pipeline) -> None:
    """Raises if a floor or a ceiling names a metric that no run measures."""
    known = [
        f"{_bound_prefix(name)}{metric}{suffix}"
        for name, shelf in with_main(pipeline.shelves).items()
        for metric in METRIC_NAMES
        for suffix in ("", f"_at_{shelf.k or pipeline.k}")
    ]
    for kind, bounds in (("floors", pipeline.gate.floors), ("ceilings", pipeline.gate.ceilings)):
        for name in bounds:
            if name not in known:
                (closest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
                raise InputError(f"gate.{kind}: {name} is not a metric (did you mean {closest}?).")


def _broken_bounds(pipeline: Pipeline, stats: Mapping[str, ListStats]) -> Iterator[str]:
    shelves = with_main(pipeline.shelves)
    for kind, bounds in (("floor", pipeline.gate.floors), ("ceiling", pipeline.gate.ceilings)):
        for key, bound in bounds.items():
            shelf = key.rpartition("/")[0] or MAIN
            measured = final_metrics(stats.get(shelf, ListStats()).metrics)
            metrics = {_bound_prefix(shelf) + metric: value for metric, value in measured.items()}
            name_at_k = f"{key}_at_{shelves[shelf].k or pipeline.k}"
            name = name_at_k if name_at_k in metrics else key
            if not metrics:
                yield f"{name} has a {kind}, but this run measured nothing."
            elif name not in metrics:
                raise InputError(
                    f"gate.{kind}s: {name} is not one of {', '.join(sorted(metrics))}."
                )
            # Put this way round, a metric that is NaN breaks either bound.
            elif not (metrics[name] >= bound if kind == "floor" else metrics[name] <= bound):
                sentence = f"{name} is {metrics[name]:.4g}, past its {kind} of {bound:g}."
                yield sentence + _group_behind(name, stats[shelf])


def _group_behind(metric: str, stats: ListStats) -> str:
    """Returns a sentence that names the worst group, if the metric is about that."""
    figure = WORST_GROUP_METRICS.get(metric.rpartition("/")[2].partition("_at_")[0])
    groups = [
        (figures[figure], f" That is the group “{name}” by {by}, of {figures['users']:,.0f} users.")
        for by, groups in stats.user_groups.items()
        for name, figures in groups.items()
        if figure
    ]
    return min(groups)[1] if groups else ""


def _bound_prefix(shelf: str) -> str:
    return "" if shelf == MAIN else f"{shelf}/"


# Drops from the figures of an earlier version


class Outcome(IntEnum):
    """How a check ended. Where it is made against two versions, the lower value counts."""

    PASSED = 0
    FAILED = 1
    SKIPPED = 2


class ComparisonResult(NamedTuple):
    check: str
    outcome: Outcome
    # Why it failed or was skipped.
    sentence: str = ""


def _compare_with_predecessors(
    pipeline: Pipeline, stats: Mapping[str, ListStats], predecessors: list[Version]
) -> list[ComparisonResult]:
    """Returns each check's best result against the versions that the run would replace or follow.

    A figure need only hold against one of them, so that a day's bad lists can be mended.
    """
    results = [
        result
        for version in predecessors
        for result in _Comparison(pipeline, stats, version.manifest).results()
    ]
    best: dict[str, ComparisonResult] = {}
    for result in sorted(results, key=lambda result: result.outcome):
        best.setdefault(result.check, result)
    return list(best.values())


def served_count_name(shelf: str) -> str:
    """Returns the name under which `counts` has the number of lists that the model filled."""
    return "users_served" if shelf == MAIN else "lists_served"


@dataclass(frozen=True)
class _Comparison:
    """Checks that none of a run's figures has fallen too far below those of one earlier version.

    A check that could be made for that version and cannot be made now has failed. Otherwise a
    change of settings could get a collapse past the gate.
    """

    pipeline: Pipeline
    stats: Mapping[str, ListStats]
    earlier: Manifest

    def results(self) -> Iterator[ComparisonResult]:
        gate = self.pipeline.gate
        yield from self._count("events", MAIN, "events", gate.max_events_drop)
        yield from self._count("items on offer", MAIN, "items_on_offer", gate.max_items_drop)
        # With its first roles, a log has far fewer hits and lists, as views stop counting as goals.
        # Any later change of roles is compared as usual, since it may be a mistake.
        if "goals" in self.stats[MAIN].counts and "goals" not in self.earlier.counts:
            reason = "when the event types had no roles"
            yield self._skipped(NDCG, reason, subject=f"{NDCG} and the lists served")
        else:
            # Among many views, the loss of most purchases would hardly show in the events.
            yield from self._count("goals", MAIN, "goals", gate.max_events_drop)
            for shelf in self._common_shelves():
                check = "users served" if shelf == MAIN else f"lists served on the shelf {shelf}"
                yield from self._count(check, shelf, served_count_name(shelf), gate.max_users_drop)
                yield from self._ndcg(shelf)
        had_times = self.earlier.config["source"].get("time_format") != "none"
        if gate.max_silent_days is not None and had_times and not self.pipeline.source.has_times:
            yield self._cannot_compare("age of the newest event", "this run reads no times")

    @cached_property
    def _changed_keys(self) -> list[str]:
        return list(changed_settings(self.earlier.config, redacted_config(self.pipeline)))

    def _has_changed(self, *settings: str) -> bool:
        return any(is_under(key, settings) for key in self._changed_keys)

    def _common_shelves(self) -> list[str]:
        """Returns the shelves that the earlier version had too, with lists for the same thing."""
        return [
            name
            for name in with_main(self.pipeline.shelves)
            if name in self.earlier.stats and not self._has_changed(f"shelves.{name}.for")
        ]

    def _before_and_now(self, shelf: str) -> tuple[ListStats, ListStats]:
        return self.earlier.stats[shelf], self.stats.get(shelf, ListStats())

    def _count(
        self, check: str, shelf: str, count: str, max_drop: float | None
    ) -> Iterator[ComparisonResult]:
        before, now = (stats.counts.get(count) for stats in self._before_and_now(shelf))
        if max_drop is None or before is None:
            return
        if now is None:
            yield self._cannot_compare(check, "this run does not count them")
        else:
            yield self._check_drop(check, before, now, max_drop)

    def _ndcg(self, shelf: str) -> Iterator[ComparisonResult]:
        gate, both = self.pipeline.gate, self._before_and_now(shelf)
        if (max_drop := gate.max_ndcg_drop) is None:
            return
        check, tests, scale_settings = NDCG, "users", list(DEFINES_METRICS)
        if shelf != MAIN:
            check, tests = f"{NDCG} of the shelf {shelf}", "cases"
            of_shelf = ("k", "rules.repeats", "rules.max_distance_km")
            scale_settings += ("source.columns.basket", *(f"shelves.{shelf}.{k}" for k in of_shelf))
        before, now = (metric_of(stats.metrics, LAST_STEP, "ndcg") for stats in both)
        popular_before, popular_now = (metric_of(stats.metrics, POPULAR, "ndcg") for stats in both)
        tests_before, tests_now = (stats.counts.get(f"test_{tests}", 0) for stats in both)
        hits_before = tests_before * (metric_of(both[0].metrics, LAST_STEP, "hit_rate") or 0)
        # Once begun, the check carries on, so that a log which hovers at a limit stays guarded.
        has_begun = check in self.earlier.gate.passed_checks

        skip_reason = None
        if before is None:
            skip_reason = "which was not measured"
        elif shelf != MAIN and hits_before < MIN_SHELF_HITS and not has_begun:
            skip_reason = "which had few hits"
        elif tests_before < gate.min_test_users and not has_begun:
            skip_reason = f"which had only {tests_before} test {tests}"
        elif now is None:
            yield self._cannot_compare(check, "this run measured none")
        elif tests_now < min(gate.min_test_users, tests_before / 2):
            yield self._cannot_compare(
                check, f"test {tests} fell from {tests_before:,} to {tests_now:,}"
            )
        elif not self._has_changed(*scale_settings):
            yield self._check_drop(check, before, now, max_drop)
        elif popular_before and popular_now:
            # Another split or k moves every model's nDCG, and that of the popular items with it.
            unit = ", as a multiple of the popular items',"
            yield self._check_drop(
                check, before / popular_before, now / popular_now, max_drop, unit
            )
        else:
            yield self._cannot_compare(check, UNSCALABLE)
        if skip_reason and now is not None:
            yield self._skipped(check, skip_reason)

    def _check_drop(
        self, check: str, before: float, now: float, max_drop: float, unit: str = ""
    ) -> ComparisonResult:
        if now >= (1 - max_drop) * before:
            return ComparisonResult(check, Outcome.PASSED)
        style = "," if isinstance(now, int) else ".4f"
        sentence = (
            f"The {check}{unit} fell from {before:{style}} on {self.earlier.date} "
            f"to {now:{style}}, by more than {max_drop:.0%}."
        )
        return ComparisonResult(check, Outcome.FAILED, sentence)

    def _cannot_compare(self, check: str, reason: str) -> ComparisonResult:
        date = self.earlier.date
        sentence = f"The {check} could be checked on {date} and cannot be now: {reason}."
        return ComparisonResult(check, Outcome.FAILED, sentence)

    def _skipped(self, check: str, reason: str, subject: str | None = None) -> ComparisonResult:
        date = self.earlier.date
        sentence = f"The gate did not compare {subject or check} with {date}, {reason}."
        return ComparisonResult(check, Outcome.SKIPPED, sentence)
