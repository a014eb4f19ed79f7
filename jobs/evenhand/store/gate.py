"""Decides whether a run's lists may go live."""

import datetime as dt
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from evenhand.config.pipeline import Pipeline
from evenhand.config.publishing import Gate
from evenhand.errors import InputError
from evenhand.results import Metrics, Note
from evenhand.store.manifest import Manifest, Verdict, final_metrics
from evenhand.store.secrets import public_config
from evenhand.store.versions import Store

FAULTS = {
    "unknown": "Entries that are no item",
    "blocked": "Blocked or unavailable entries",
    "doubled": "Doubled entries",
    "non_finite": "Entries without a finite score",
    "seen": "Entries that their user has seen",
    "past_k": "Entries past rank k",
}

# The settings that define each figure. The model and the chain are not among them: a change
# there that ruins the lists is what the gate is for.
DEFINES_EVENTS = ("source.filter", "source.columns")
DEFINES_USERS = (*DEFINES_EVENTS, "prepare", "rules.max_distance_km")
DEFINES_NDCG = (*DEFINES_USERS, "k", "split", "rules.repeats")


@dataclass(frozen=True)
class Comparison:
    name: str
    before: float | None
    now: float | None
    max_drop: float | None
    settings: tuple[str, ...]
    obstacle: str | None = None


def decide(
    store: Store,
    pipeline: Pipeline,
    date: dt.date,
    summary: Note,
    faults: Mapping[str, int],
    force: bool = False,
) -> Verdict:
    verdict = Verdict(
        reasons=[f"{text}: {faults[key]:,}." for key, text in FAULTS.items() if faults.get(key)]
    )
    doubts = [
        *filter(None, [dead_feed(pipeline, date, summary)]),
        *_out_of_bounds(pipeline.gate, final_metrics(summary.metrics), pipeline.k),
    ]
    if not summary.counts.get("recommendations"):
        verdict.reasons.append(
            "No user has a list: the rules forbid every item, or each user has seen them all "
            "(see rules.repeats)."
        )
    # A first date has nothing before it, but a second attempt at it must not lose the log either.
    if earlier := next(store.published(before=date), None) or store.standing(date):
        verdict.compared_with = f"{earlier.date}/{earlier.name}"
        collapses, verdict.skipped = _compare(pipeline, date, summary, earlier.manifest)
        doubts += collapses
    if withdrawal := store.withdrawal(date):
        if force or store.standing(date):
            verdict.revives = withdrawal.id
        else:
            doubts.append(f"{date} was rolled back, and only --force revives it.")
    (verdict.waived if force else verdict.reasons).extend(doubts)
    return verdict


def dead_feed(pipeline: Pipeline, date: dt.date, summary: Note) -> str | None:
    """Says so if the log's newest event is too long before `date`. Ingest's note is enough."""
    limit, newest_event = pipeline.gate.max_silent_days, summary.details["newest_event"]
    if limit is None or newest_event is None:
        return None
    newest = dt.datetime.fromisoformat(newest_event).astimezone(pipeline.zone).date()
    if (silent := (date - newest).days) <= limit:
        return None
    return (
        f"The newest event, of {newest}, is {silent} days old, and gate.max_silent_days is {limit}."
    )


def _out_of_bounds(gate: Gate, metrics: Metrics, k: int) -> Iterator[str]:
    for kind, bounds, sign in (("floor", gate.floors, 1), ("ceiling", gate.ceilings, -1)):
        for given, bound in bounds.items():
            name = f"{given}_at_{k}" if f"{given}_at_{k}" in metrics else given
            if not metrics:
                yield f"{name} has a {kind}, but this run measured nothing."
            elif name not in metrics:
                raise InputError(
                    f"gate.{kind}s: {name} is not one of {', '.join(sorted(metrics))}."
                )
            elif not sign * metrics[name] >= sign * bound:
                yield f"{name} is {metrics[name]:.4g}, past its {kind} of {bound:g}."


def _compare(
    pipeline: Pipeline, date: dt.date, summary: Note, earlier: Manifest
) -> tuple[list[str], list[str]]:
    """The collapses, and the comparisons that were skipped."""
    config = public_config(pipeline)
    collapses, skipped = [], []
    for figure in _comparisons(pipeline, date, summary, earlier):
        if figure.max_drop is None:
            continue
        changed = [k for k in figure.settings if _setting(config, k) != _setting(earlier.config, k)]
        obstacle = f"{changed[0]} has changed" if changed else figure.obstacle
        if obstacle or figure.before is None or figure.now is None:
            why = obstacle or "it was not measured both times"
            skipped.append(f"The gate did not compare {figure.name} with {earlier.date}: {why}.")
        elif not figure.now >= (1 - figure.max_drop) * figure.before:
            style = "," if isinstance(figure.now, int) else ".4f"
            collapses.append(
                f"The {figure.name} fell from {figure.before:{style}} on {earlier.date} "
                f"to {figure.now:{style}}, by more than {figure.max_drop:.0%}."
            )
    return collapses, skipped


def _comparisons(
    pipeline: Pipeline, date: dt.date, summary: Note, earlier: Manifest
) -> Iterator[Comparison]:
    gate, both = pipeline.gate, (earlier, summary)
    before, now = (run.counts.get("events") for run in both)
    yield Comparison("events", before, now, gate.max_events_drop, DEFINES_EVENTS)
    before, now = (run.counts.get("users_served") for run in both)
    yield Comparison("users served", before, now, gate.max_users_drop, DEFINES_USERS)
    if earlier.date < date and pipeline.split.method != "none":
        old, new = (run.metrics.get("final", {}).get(f"ndcg_at_{pipeline.k}") for run in both)
        tested = min(run.counts.get("test_users", 0) for run in both)
        too_few = f"{tested} test users are too few" if tested < gate.min_test_users else None
        yield Comparison("nDCG", old, new, gate.max_ndcg_drop, DEFINES_NDCG, too_few)


def _setting(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = (config or {}).get(part)
    # A release that adds a setting which is off has changed nothing.
    return {k: v for k, v in config.items() if v} if isinstance(config, dict) else config
