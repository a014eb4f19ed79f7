"""The sentences that a report opens with: what was gained, and what it cost."""

from evenhand.metrics.evaluation import POPULAR, TRENDING, Evaluation
from evenhand.report.content import Report
from evenhand.report.glossary import TERMS, change

GAINS = {"coverage": "catalogue coverage", "aplt": "the long tail's share of a list"}
OFFERS = {POPULAR: "the most popular items", TRENDING: "what is trending"}


def opening(report: Report) -> list[str]:
    evaluation = report.evaluation
    if not evaluation or not evaluation.users:
        return ["Nothing was held out to test these lists on, so there are no metrics."]
    if not all("aplt" in evaluation.metrics[label] for label in report.pair):
        empty = next(x for x in report.pair if "aplt" not in evaluation.metrics[x])
        return [f"{report.called(empty)} has no list for any test user."]
    if report.before == report.after:
        return [_state(report, evaluation), *_against_rivals(report, evaluation)]
    before, after = (evaluation.metrics[label] for label in report.pair)
    cause = report.cause or f"Against {report.called(report.before)}, {report.called(report.after)}"
    (verb, first), (next_verb, second) = (_move(name, before[name], after[name]) for name in GAINS)
    gains = f"{verb} {first} and {second if next_verb == verb else f'{next_verb} {second}'}"
    cost, *doubt = _cost(report, evaluation)
    return [f"{cause} {gains}, {cost}.", *doubt, *_against_rivals(report, evaluation)]


def _state(report: Report, evaluation: Evaluation) -> str:
    found = evaluation.metrics[report.after]
    return (
        f"With no re-ranking, the lists reach an nDCG of {found['ndcg']:.4f}, cover "
        f"{found['coverage']:.1%} of the catalogue and give the long tail {found['aplt']:.1%} of "
        "a list."
    )


def _move(name: str, before: float, after: float) -> tuple[str, str]:
    old, new = TERMS[name].show(before), TERMS[name].show(after)
    if old == new:
        return "left", f"{GAINS[name]} at {old}"
    return "raised" if after > before else "lowered", f"{GAINS[name]} from {old} to {new}"


def _cost(report: Report, evaluation: Evaluation) -> list[str]:
    interval = evaluation.relative_change(report.after)
    if interval is None:
        old, new = (evaluation.metrics[label]["ndcg"] for label in report.pair)
        return [f"while nDCG went from {old:.4f} to {new:.4f}"]
    if interval.low == interval.high == 0:
        return ["with no change in accuracy (nDCG)"]
    kind = "at a cost of" if interval.estimate < 0 else "with a gain of"
    verdict = ", so the change may be chance" if interval.low <= 0 <= interval.high else ""
    return [
        f"{kind} {abs(interval.estimate):,.1%} in accuracy (nDCG)",
        f"Over {evaluation.users:,} test users, the 95% interval of the change in nDCG is "
        f"{change(interval.low)} to {change(interval.high)}{verdict}.",
    ]


def _against_rivals(report: Report, evaluation: Evaluation) -> list[str]:
    """How the lists fare against the better of those that are the same for everybody."""
    if not (rival := report.rival):
        return []
    found, offer = evaluation.metrics, OFFERS[rival]
    ratio = found[report.after]["ndcg"] / found[rival]["ndcg"]
    if ratio < 1:
        return [f"Simply offering {offer} does better: these lists reach {ratio:.0%} of its nDCG."]
    return [f"The lists score {ratio:.2f} times the nDCG of simply offering {offer}."]
