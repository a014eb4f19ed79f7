"""Decides whether a run's lists may go live.

The gate's comparisons of a run's figures with those of a version that was accepted.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from evenhand.config.pipeline import Gate, Pipeline
from evenhand.errors import InputError
from evenhand.metrics.list_stats import ListStats, metric_of
from evenhand.pipeline.results import StageResult
from evenhand.publish.manifest import GateVerdict, Manifest, final_metrics
from evenhand.publish.stored_config import (
    changed_settings,
    is_under,
    measured_alike,
    redacted_config,
)
from evenhand.publish.versions import Version, VersionStore

FAULTS = {
    "unknown": "Entries that are no item",
    "blocked": "Blocked or unavailable entries",
    "doubled": "Doubled entries",
    "non_finite": "Entries without a finite score",
    "seen": "Entries that their user has seen",
    "past_k": "Entries past rank k",
}
# Lists that are dated long after their newest event would keep every day in between from going
# live. So `--force` waives a silence only up to this length, which is the gate's default.
MAX_FORCED_SILENT_DAYS = 14


def decide(
    store: VersionStore,
    pipeline: Pipeline,
    date: dt.date,
    newest_event: dt.datetime | None,
    summary: StageResult,
    faults: Mapping[str, int],
    force: bool = False,
) -> GateVerdict:
    """Makes every check. `force` waives all but those on the lists and on a long silence.

    `faults` has counts by the keys of `FAULTS`, and a shelf's by keys such as `similar/seen`.
    """
    texts = FAULTS | {
        f"{name}/{key}": f"{text}, on the shelf {name}"
        for name in pipeline.shelves
        for key, text in FAULTS.items()
    }
    verdict = GateVerdict(
        reasons=[f"{text}: {faults[key]:,}." for key, text in texts.items() if faults.get(key)]
    )
    doubts: list[str] = []
    if silence := stale_feed_reason(pipeline, date, newest_event):
        is_final = stale_feed_reason(pipeline, date, newest_event, force=True)
        (verdict.reasons if is_final else doubts).append(silence)
    doubts += _out_of_bounds(pipeline, summary)
    if not summary.counts.get("recommendations"):
        verdict.reasons.append(
            "No user has a list: the rules forbid every item, or each user has seen them all "
            "(see rules.repeats)."
        )
    if predecessors := store.predecessors(date):
        verdict.compared_with = f"{predecessors[0].date}/{predecessors[0].name}"
    for ruling in _best_rulings(pipeline, summary, predecessors):
        match ruling.outcome:
            case Outcome.HELD:
                verdict.held.append(ruling.check)
            case Outcome.FAILED:
                doubts.append(ruling.sentence)
            case Outcome.SKIPPED:
                verdict.skipped.append(ruling.sentence)
    if not force and (refusal := rolled_back_reason(store, date)):
        doubts.append(refusal)
    elif withdrawal := store.withdrawal(date):
        verdict.revives = withdrawal.id
    verdict.can_be_forced = bool(doubts) and not (force or verdict.reasons)
    (verdict.waived if force else verdict.reasons).extend(doubts)
    return verdict


def rolled_back_reason(store: VersionStore, date: dt.date) -> str | None:
    """A sentence if the whole date was withdrawn and has not been revived, and otherwise None."""
    withdrawal = store.withdrawal(date)
    if withdrawal is None or withdrawal.id is None or store.published_for(date):
        return None
    return f"{date} was rolled back, and only --force revives it."


def stale_feed_reason(
    pipeline: Pipeline, date: dt.date, newest_event: dt.datetime | None, force: bool = False
) -> str | None:
    """A sentence if the log's newest event is too long before `date`, and otherwise None."""
    limit = pipeline.gate.max_silent_days
    if limit is None or newest_event is None:
        return None
    newest = newest_event.astimezone(pipeline.zone).date()
    if (silent := (date - newest).days) <= max(limit, MAX_FORCED_SILENT_DAYS if force else 0):
        return None
    return (
        f"The newest event, of {newest}, is {silent} days old, and gate.max_silent_days is {limit}."
    )


def _out_of_bounds(pipeline: Pipeline, summary: StageResult) -> Iterator[str]:
    gate = pipeline.gate
    for kind, bounds, sign in (("floor", gate.floors, 1), ("ceiling", gate.ceilings, -1)):
        for given, bound in bounds.items():
            metrics, k = final_metrics(summary.metrics), pipeline.k
            if (shelf := given.rpartition("/")[0]) in pipeline.shelves:
                own = final_metrics(summary.shelves.get(shelf, ListStats()).metrics)
                metrics = {f"{shelf}/{metric}": value for metric, value in own.items()}
                k = pipeline.shelves[shelf].k or k
            name = f"{given}_at_{k}" if f"{given}_at_{k}" in metrics else given
            if not metrics:
                yield f"{name} has a {kind}, but this run measured nothing."
            elif name not in metrics:
                raise InputError(
                    f"gate.{kind}s: {name} is not one of {', '.join(sorted(metrics))}."
                )
            elif not sign * metrics[name] >= sign * bound:
                yield f"{name} is {metrics[name]:.4g}, past its {kind} of {bound:g}."


def _best_rulings(
    pipeline: Pipeline, summary: StageResult, predecessors: list[Version]
) -> list[Ruling]:
    """Each check's best outcome against the versions that the run would replace or follow.

    A figure need only hold against one of them, so that a day's bad lists can be mended.
    """
    found = [
        each for version in predecessors for each in compare(pipeline, summary, version.manifest)
    ]
    best: dict[str, Ruling] = {}
    for ruling in sorted(found, key=lambda ruling: ruling.outcome):
        best.setdefault(ruling.check, ruling)
    return list(best.values())


NDCG = "nDCG"
# With fewer tests that have a hit, a shelf's nDCG can halve by chance.
MIN_SHELF_HITS = 50


class Outcome(IntEnum):
    """How a check ended. Where it is made against two versions, the lower value counts."""

    HELD = 0
    FAILED = 1
    SKIPPED = 2


@dataclass(frozen=True)
class Ruling:
    """The outcome of one check against one earlier version, and the words for it."""

    check: str
    outcome: Outcome
    sentence: str = ""


def compare(pipeline: Pipeline, summary: StageResult, earlier: Manifest) -> Iterator[Ruling]:
    """Checks that none of the run's figures has fallen too far below those of `earlier`.

    A check that could be made for `earlier` and cannot be made now has failed.
    """
    gate, has_new_roles = pipeline.gate, _has_new_roles(pipeline, summary, earlier)
    for check, count, max_drop in (
        ("events", "events", gate.max_events_drop),
        # Among many views, the loss of most purchases would hardly show in the events.
        ("goals", "goals", None if has_new_roles else gate.max_events_drop),
        ("users served", "users_served", None if has_new_roles else gate.max_users_drop),
        ("items on offer", "items_on_offer", gate.max_items_drop),
    ):
        before, now = earlier.counts.get(count), summary.counts.get(count)
        if max_drop is None or before is None:
            continue
        if now is None:
            yield _impossible(check, earlier, "this run does not count them")
        else:
            yield _fall(check, earlier, before, now, max_drop)
    if has_new_roles:
        sentence = (
            f"The gate did not compare {NDCG} and the lists served with {earlier.date}, "
            "when the event types had other roles."
        )
        yield Ruling(NDCG, Outcome.SKIPPED, sentence)
    else:
        is_alike = measured_alike(earlier.config, redacted_config(pipeline))
        yield from _accuracy(NDCG, gate, earlier, (earlier, summary), "users", is_alike)
        yield from _shelves(pipeline, summary, earlier)
    had_times = earlier.config["source"].get("time_format") != "none"
    if gate.max_silent_days is not None and had_times and not pipeline.source.has_times:
        yield _impossible("age of the newest event", earlier, "this run reads no times")


def _has_new_roles(pipeline: Pipeline, summary: StageResult, earlier: Manifest) -> bool:
    """Whether other event types are goals now, which changes who gets a list and what is a hit."""
    changed = changed_settings(earlier.config, redacted_config(pipeline))
    is_first = "goals" in summary.counts and "goals" not in earlier.counts
    return is_first or any(is_under(key, ["source.events"]) for key in changed)


def _shelves(pipeline: Pipeline, summary: StageResult, earlier: Manifest) -> Iterator[Ruling]:
    """Checks the shelves that `earlier` had too, with lists for the same kind of thing."""
    gate, config = pipeline.gate, redacted_config(pipeline)
    changed = changed_settings(earlier.config, config)
    for name in (name for name in pipeline.shelves if name in earlier.shelves):
        if f"shelves.{name}.for" in changed:
            continue
        sides = earlier.shelves[name], summary.shelves.get(name, ListStats())
        if gate.max_users_drop is not None:
            before, now = (side.counts.get("lists_served", 0) for side in sides)
            yield _fall(
                f"lists served on the shelf {name}", earlier, before, now, gate.max_users_drop
            )
        own = (f"shelves.{name}.{key}" for key in ("k", "rules.repeats", "rules.max_distance_km"))
        is_alike = measured_alike(earlier.config, config, ["source.columns.basket", *own])
        check = f"{NDCG} of the shelf {name}"
        hit_rate = metric_of(sides[0].metrics, "final", "hit_rate") or 0
        hits = hit_rate * sides[0].counts.get("test_cases", 0)
        if hits >= MIN_SHELF_HITS or check in earlier.gate.held:
            yield from _accuracy(check, gate, earlier, sides, "cases", is_alike)
        elif gate.max_ndcg_drop is not None and sides[1].metrics:
            sentence = f"The gate did not compare {check} with {earlier.date}, which had few hits."
            yield Ruling(check, Outcome.SKIPPED, sentence)


def _accuracy(
    check: str,
    gate: Gate,
    earlier: Manifest,
    sides: tuple[ListStats | Manifest, ListStats],
    tested: Literal["users", "cases"],
    is_alike: bool,
) -> Iterator[Ruling]:
    """Compares nDCG. `sides` are the earlier figures and this run's, on one scale if `is_alike`."""
    if (max_drop := gate.max_ndcg_drop) is None:
        return
    enough = gate.min_test_users
    tests_before, tests_now = (side.counts.get(f"test_{tested}", 0) for side in sides)
    before, now = (metric_of(side.metrics, "final", "ndcg") for side in sides)
    popular_before, popular_now = (metric_of(side.metrics, "popular", "ndcg") for side in sides)
    # Once begun, the check carries on, so that a log which hovers at the limit stays guarded.
    if before is None or (tests_before < enough and check not in earlier.gate.held):
        if now is not None:
            why = "was not measured" if before is None else f"had only {tests_before} test {tested}"
            sentence = f"The gate did not compare {check} with {earlier.date}, which {why}."
            yield Ruling(check, Outcome.SKIPPED, sentence)
    elif now is None:
        yield _impossible(check, earlier, "this run measured none")
    elif tests_now < min(enough, tests_before / 2):
        yield _impossible(
            check, earlier, f"test {tested} fell from {tests_before:,} to {tests_now:,}"
        )
    elif is_alike:
        yield _fall(check, earlier, before, now, max_drop)
    elif popular_before and popular_now:
        # Another split or k moves every model's nDCG, and that of the popular items with it.
        lifts = before / popular_before, now / popular_now
        yield _fall(check, earlier, *lifts, max_drop, ", as a multiple of the popular items',")
    else:
        yield _impossible(check, earlier, "it is measured otherwise, and popular items have no hit")


def _fall(
    check: str, earlier: Manifest, before: float, now: float, max_drop: float, unit: str = ""
) -> Ruling:
    if now >= (1 - max_drop) * before:
        return Ruling(check, Outcome.HELD)
    style = "," if isinstance(now, int) else ".4f"
    sentence = (
        f"The {check}{unit} fell from {before:{style}} on {earlier.date} "
        f"to {now:{style}}, by more than {max_drop:.0%}."
    )
    return Ruling(check, Outcome.FAILED, sentence)


def _impossible(check: str, earlier: Manifest, why: str) -> Ruling:
    sentence = f"The {check} could be checked on {earlier.date} and cannot be now: {why}."
    return Ruling(check, Outcome.FAILED, sentence)
