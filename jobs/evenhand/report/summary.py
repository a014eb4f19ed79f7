from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import POPULAR, TRENDING, Metrics
from evenhand.report.content import Report
from evenhand.report.wording import METRIC_TERMS, format_change

OPENING_METRICS = {"coverage": "catalogue coverage", "aplt": "the long tail's share of a list"}
YARDSTICK_NAMES = {POPULAR: "the most popular items", TRENDING: "what is trending"}
UNTESTED = "Nothing was held out to test these lists on, so their accuracy is unknown."


def opening_sentences(report: Report) -> list[str]:
    """Says what the lists gained in exposure, what that cost, and whether they beat a yardstick."""
    if not (exposure := report.headline_exposure):
        return [UNTESTED]
    if "aplt" not in exposure.before or "aplt" not in exposure.after:
        empty_label = report.before if "aplt" not in exposure.before else report.after
        users = "user" if report.published else "test user"
        return [f"{report.name_of(empty_label)} has no list for any {users}."]
    gains = _describe_gains(report, exposure.before, exposure.after, exposure.whose)
    if not (evaluation := report.tested):
        return [f"{gains}.", UNTESTED]
    cost, *uncertainty = _describe_cost(report, evaluation)
    against_yardstick = _compare_with_yardstick(report, evaluation)
    return [f"{gains}, {cost} on held-out events.", *uncertainty, *against_yardstick]


def _describe_gains(report: Report, before: Metrics, after: Metrics, whose: str) -> str:
    if report.before == report.after:
        coverage, tail_share = (METRIC_TERMS[name].show(after[name]) for name in OPENING_METRICS)
        return (
            f"With no re-ranking, {whose} cover {coverage} of the catalogue and give the long "
            f"tail {tail_share} of a list"
        )
    before_name, after_name = report.name_of(report.before), report.name_of(report.after)
    cause = report.cause or f"Against {before_name}, {after_name}"
    moves = (_describe_move(name, before[name], after[name]) for name in OPENING_METRICS)
    (first_verb, first), (second_verb, second) = moves
    if second_verb != first_verb:
        second = f"{second_verb} {second}"
    return f"{cause} {first_verb} {first} and {second} in {whose}"


def _describe_move(metric: str, before: float, after: float) -> tuple[str, str]:
    """Returns a verb and the words that follow it."""
    name, term = OPENING_METRICS[metric], METRIC_TERMS[metric]
    old, new = term.show(before), term.show(after)
    if old == new:
        return "left", f"{name} at {old}"
    return "raised" if after > before else "lowered", f"{name} from {old} to {new}"


def _describe_cost(report: Report, evaluation: Evaluation) -> list[str]:
    """Returns the clause on accuracy, and perhaps a sentence on how sure it is."""
    old, new = (evaluation.metrics[label]["ndcg"] for label in (report.before, report.after))
    if report.before == report.after:
        return [f"with an accuracy (nDCG) of {new:.4f}"]
    change = evaluation.relative_change(report.after)
    if change is None:
        return [f"while accuracy (nDCG) went from {old:.4f} to {new:.4f}"]
    if change.low == change.high == 0:
        return ["with no change in accuracy"]
    direction = "at a cost of" if change.estimate < 0 else "with a gain of"
    caveat = ", so the change may be chance" if change.low <= 0 <= change.high else ""
    return [
        f"{direction} {abs(change.estimate):,.1%} in accuracy",
        f"Over {evaluation.users:,} test users, the 95% interval of the change in accuracy (nDCG) "
        f"is {format_change(change.low)} to {format_change(change.high)}{caveat}.",
    ]


def _compare_with_yardstick(report: Report, evaluation: Evaluation) -> list[str]:
    if not (yardstick := report.best_yardstick):
        return []
    offering = f"offering {YARDSTICK_NAMES[yardstick]}"
    ratio = evaluation.metrics[report.after]["ndcg"] / evaluation.metrics[yardstick]["ndcg"]
    if ratio < 1:
        return [f"Simply {offering} does better: these lists reach {ratio:.2f} times its nDCG."]
    return [f"The lists score {ratio:.2f} times the nDCG of simply {offering}."]
