"""The sentences that a report opens with: what was gained, and what it cost.

A run, a comparison and the API all print these.

Says why a comparison picked a setting.
"""

from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import POPULAR, TRENDING, Metrics
from evenhand.report.content import Report
from evenhand.report.wording import METRIC_TERMS, format_change

GAINS = {"coverage": "catalogue coverage", "aplt": "the long tail's share of a list"}
OFFERS = {POPULAR: "the most popular items", TRENDING: "what is trending"}
UNTESTED = "Nothing was held out to test these lists on, so their accuracy is unknown."


def opening_sentences(report: Report) -> list[str]:
    if not (exposure := report.headline_exposure):
        return [UNTESTED]
    if "aplt" not in exposure.before or "aplt" not in exposure.after:
        empty = report.before if "aplt" not in exposure.before else report.after
        users = "user" if report.published else "test user"
        return [f"{report.called(empty)} has no list for any {users}."]
    first = _gains(report, exposure.before, exposure.after, exposure.whose)
    if not (evaluation := report.tested):
        return [f"{first}.", UNTESTED]
    cost, *doubt = _cost(report, evaluation)
    return [f"{first}, {cost} on held-out events.", *doubt, *_against_rival(report, evaluation)]


def _gains(report: Report, before: Metrics, after: Metrics, whose: str) -> str:
    if report.before == report.after:
        coverage, tail_share = (METRIC_TERMS[name].show(after[name]) for name in GAINS)
        return (
            f"With no re-ranking, {whose} cover {coverage} of the catalogue and give the long "
            f"tail {tail_share} of a list"
        )
    cause = report.cause or f"Against {report.called(report.before)}, {report.called(report.after)}"
    (verb, first), (next_verb, second) = (_move(name, before[name], after[name]) for name in GAINS)
    gains = f"{verb} {first} and {second if next_verb == verb else f'{next_verb} {second}'}"
    return f"{cause} {gains} in {whose}"


def _move(name: str, before: float, after: float) -> tuple[str, str]:
    old, new = METRIC_TERMS[name].show(before), METRIC_TERMS[name].show(after)
    if old == new:
        return "left", f"{GAINS[name]} at {old}"
    return "raised" if after > before else "lowered", f"{GAINS[name]} from {old} to {new}"


def _cost(report: Report, evaluation: Evaluation) -> list[str]:
    """The clause on accuracy, and perhaps a sentence on how sure it is."""
    old, new = (evaluation.metrics[label]["ndcg"] for label in (report.before, report.after))
    if report.before == report.after:
        return [f"with an accuracy (nDCG) of {new:.4f}"]
    interval = evaluation.relative_change(report.after)
    if interval is None:
        return [f"while accuracy (nDCG) went from {old:.4f} to {new:.4f}"]
    if interval.low == interval.high == 0:
        return ["with no change in accuracy"]
    kind = "at a cost of" if interval.estimate < 0 else "with a gain of"
    verdict = ", so the change may be chance" if interval.low <= 0 <= interval.high else ""
    return [
        f"{kind} {abs(interval.estimate):,.1%} in accuracy",
        f"Over {evaluation.users:,} test users, the 95% interval of the change in accuracy (nDCG) "
        f"is {format_change(interval.low)} to {format_change(interval.high)}{verdict}.",
    ]


def _against_rival(report: Report, evaluation: Evaluation) -> list[str]:
    """How the lists fare against the better of those that are the same for everybody."""
    if not (rival := report.rival):
        return []
    found, offer = evaluation.metrics, OFFERS[rival]
    ratio = found[report.after]["ndcg"] / found[rival]["ndcg"]
    if ratio < 1:
        return [
            f"Simply offering {offer} does better: these lists reach {ratio:.2f} times its nDCG."
        ]
    return [f"The lists score {ratio:.2f} times the nDCG of simply offering {offer}."]
