"""The gate's comparisons of a run's figures with those of a version that was accepted."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from evenhand.config.pipeline import Pipeline
from evenhand.results import Metrics, Note
from evenhand.store.manifest import Manifest
from evenhand.store.secrets import public_config
from evenhand.store.settings import measured_alike

NDCG = "nDCG"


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


def compare(pipeline: Pipeline, summary: Note, earlier: Manifest) -> Iterator[Ruling]:
    """Checks that none of the run's figures has fallen too far below those of `earlier`.

    A check that could be made for `earlier` and cannot be made now has failed.
    """
    gate = pipeline.gate
    for check, count, max_drop in (
        ("events", "events", gate.max_events_drop),
        ("users served", "users_served", gate.max_users_drop),
        ("items on offer", "items_on_offer", gate.max_items_drop),
    ):
        before, now = earlier.counts.get(count), summary.counts.get(count)
        if max_drop is None or before is None:
            continue
        if now is None:
            yield _impossible(check, earlier, "this run does not count them")
        else:
            yield _fall(check, earlier, before, now, max_drop)
    if gate.max_ndcg_drop is not None:
        yield from _accuracy(pipeline, summary, earlier, gate.max_ndcg_drop)
    had_times = earlier.config["source"].get("time_format") != "none"
    if gate.max_silent_days is not None and had_times and not pipeline.source.has_times:
        yield _impossible("age of the newest event", earlier, "this run reads no times")


def _accuracy(
    pipeline: Pipeline, summary: Note, earlier: Manifest, max_drop: float
) -> Iterator[Ruling]:
    enough = pipeline.gate.min_test_users
    users_before, users_now = (run.counts.get("test_users", 0) for run in (earlier, summary))
    before, popular_before = _ndcg(earlier.metrics, earlier.config["k"])
    now, popular_now = _ndcg(summary.metrics, pipeline.k)
    # Once begun, the check carries on, so that a log which hovers at the limit stays guarded.
    if before is None or (users_before < enough and NDCG not in earlier.gate.held):
        if now is not None:
            why = "was not measured" if before is None else f"had only {users_before} test users"
            sentence = f"The gate did not compare nDCG with {earlier.date}, which {why}."
            yield Ruling(NDCG, Outcome.SKIPPED, sentence)
    elif now is None:
        yield _impossible(NDCG, earlier, "this run measured none")
    elif users_now < min(enough, users_before / 2):
        yield _impossible(NDCG, earlier, f"test users fell from {users_before:,} to {users_now:,}")
    elif measured_alike(earlier.config, public_config(pipeline)):
        yield _fall(NDCG, earlier, before, now, max_drop)
    elif popular_before and popular_now:
        # Another split or k moves every model's nDCG, and that of the popular items with it.
        lifts = before / popular_before, now / popular_now
        yield _fall(NDCG, earlier, *lifts, max_drop, ", as a multiple of the popular items',")
    else:
        yield _impossible(NDCG, earlier, "it is measured otherwise, and popular items have no hit")


def _ndcg(metrics: dict[str, Metrics], k: int) -> tuple[float | None, float | None]:
    """The nDCG of the final lists, and that of the most popular items."""
    final, popular = (metrics.get(label, {}).get(f"ndcg_at_{k}") for label in ("final", "popular"))
    return final, popular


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
