"""Decides whether a run's lists may go live."""

import datetime as dt
from collections.abc import Iterator, Mapping

from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.publish.gate import Outcome, Ruling, compare
from evenhand.publish.manifest import GateVerdict, final_metrics
from evenhand.publish.versions import Version, VersionStore
from evenhand.results import ListStats, StageResult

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
