"""Says in plain words which groups of users are served clearly worse, or pay more for fairness."""

from typing import NamedTuple

from evenhand.metrics.evaluation import AgainstRest, UserGroup
from evenhand.report.content import Report
from evenhand.report.wording import format_change

# The report's opening names so many groups of each kind, and counts the others.
OPENING_GROUPS = 3


class Findings(NamedTuple):
    """The groups that stand out in a report's final lists, with the widest gap first."""

    served_worse: list[tuple[UserGroup, AgainstRest]]
    paying_more: list[tuple[UserGroup, AgainstRest]]


def group_sentences(report: Report) -> list[str]:
    """Returns a sentence with the figures for each group that stands out."""
    label, findings, sentences = report.after, _findings(report), []
    for group, rest in findings.served_worse:
        ndcg = group.metrics[label]["ndcg"]
        sentences.append(
            f"{_subject(group)} are served clearly worse than the rest: their accuracy (nDCG) is "
            f"{ndcg:.4f} against {rest.ndcg:.4f}, or {1 - ndcg / rest.ndcg:.0%} lower."
        )
    for group, rest in findings.paying_more:
        change = group.relative_change(label)
        assert change
        assert rest.ndcg_change is not None
        sentences.append(
            f"{_subject(group)} {_pay(report)} than the rest: their accuracy changes by "
            f"{format_change(change.estimate)}, against {format_change(rest.ndcg_change)}."
        )
    return sentences


def opening_on_groups(report: Report) -> list[str]:
    """Returns up to two sentences that name the groups that stand out."""
    predicates = "are served clearly worse", _pay(report)
    return [
        f"{_capitalised(_enumerated([group.who for group, _ in found]))} {predicate} than the rest."
        for found, predicate in zip(_findings(report), predicates, strict=True)
        if found
    ]


def _findings(report: Report) -> Findings:
    label, evaluation = report.after, report.evaluation
    compared = [
        (group, group.against_rest[label])
        for groups in (evaluation.user_groups.values() if evaluation else ())
        for group in groups.values()
        if label in group.against_rest
    ]
    worse = [(group, rest) for group, rest in compared if rest.is_served_worse]
    worse.sort(key=lambda pair: pair[0].metrics[label]["ndcg"] / pair[1].ndcg)
    paying = [(group, rest) for group, rest in compared if rest.pays_more]
    paying.sort(key=lambda pair: pair[0].figures(label)["ndcg_change"])
    return Findings(worse, paying)


def _pay(report: Report) -> str:
    """Lists from two models or from elsewhere may differ in other things than fairness."""
    if report.step_labels or report.picks:
        return "pay more for fairness"
    return f"lose more against {report.name_of(report.before)}"


def _subject(group: UserGroup) -> str:
    return f"{_capitalised(group.who)} ({group.users:,} test users)"


def _enumerated(names: list[str]) -> str:
    if len(names) > OPENING_GROUPS + 1:
        names = [*names[:OPENING_GROUPS], f"{len(names) - OPENING_GROUPS} more groups"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _capitalised(text: str) -> str:
    """Unlike `str.capitalize`, this leaves the capitals of a value such as France."""
    return text[:1].upper() + text[1:]
