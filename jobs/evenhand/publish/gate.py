"""The gate's comparisons of a run's figures with those of a version that was accepted."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from evenhand.config.pipeline import Pipeline
from evenhand.config.publishing import Gate
from evenhand.publish.manifest import Manifest
from evenhand.publish.safe_text import redacted_config
from evenhand.publish.stored_config import changed_settings, is_under, measured_alike
from evenhand.results import ListStats, StageResult, metric_of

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
