"""What the report and the commands call each metric and each setting, and how they print numbers.

Commands import this when they start, so it imports nothing heavy.
"""

from collections.abc import Iterable
from typing import NamedTuple

from evenhand.dataset.settings import Popularity, Split
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.chain import Chain
from evenhand.settings import non_default_settings


class Term(NamedTuple):
    """A metric's name, its meaning in a few words, and the format of its values."""

    name: str
    meaning: str
    style: str = ".4f"

    def show(self, value: float | None) -> str:
        return "–" if value is None else format_number(value, self.style)

    @property
    def is_share(self) -> bool:
        return self.style.endswith("%")

    def difference(self, before: float | None, after: float | None) -> str:
        """Prints a share's change in points, between the figures as shown, and any other in %."""
        if before is None or after is None:
            return ""
        if self.is_share:
            old, new = (float(f"{value:{self.style}}".rstrip("%")) for value in (before, after))
            return f"{format_number(new - old, '+z.1f')} points"
        return format_change(after / before - 1) if before else ""


METRIC_SECTIONS = {
    "Accuracy": {
        "ndcg": Term("nDCG", "Hits, counting more near the top of the list"),
        "precision": Term("Precision", "Share of a list's places that are hits"),
        "recall": Term("Recall", "Share of the user's held-out items that is found"),
        "hit_rate": Term("Hit rate", "Share of users with a hit"),
        "revenue": Term("Revenue", "Sum of the prices of a user's hits, one unit each", ",.2f"),
        "map": Term("MAP", "Mean of the precision at each hit"),
        "ndcg_served": Term("nDCG, served", "Over users who have a list"),
        "precision_served": Term("Precision, served", "Over users who have a list"),
        "users_served": Term("Users served", "Test users who have a list", ",.0f"),
    },
    "Popularity of a test user's list": {
        "arp": Term("ARP", "Users that a listed item already has; lower is more novel", ",.1f"),
        "arp_norm": Term("ARP, scaled", "As a share of the most popular item's users", ".1%"),
        "epc": Term("EPC", "Share of users to whom a listed item is new", ".1%"),
        "aplt": Term("APLT", "The long tail's share of a list", ".1%"),
        "aplt_discounted": Term("APLT, discounted", "Counting more near the top", ".1%"),
        "aclt": Term("ACLT", "Long-tail items in a list", ".2f"),
        "demographic_disparity": Term(
            "Disparity", "Protected items' share of a list, less that of the catalogue", "+.3f"
        ),
        "popc": Term("PopC", "Popularity of the listed categories; 1 is the top one", ".3f"),
    },
    "Spread of the test users' lists": {
        "coverage": Term("Coverage", "Share of the catalogue on these users' lists", ".1%"),
        "tail_coverage": Term("Tail coverage", "The same for the long tail", ".1%"),
        "gini": Term("Gini", "Inequality of recommendations; 0 is even", ".3f"),
        "gini_diversity": Term("Gini diversity", "The reverse; 1 is even", ".3f"),
        "popi": Term("PopI", "Area under the PopI curve; higher is less biased"),
        "expp": Term("ExpP", "Gap from equal exposure for all items; lower is better"),
        "expr": Term("ExpR", "Gap from exposure that follows demand; lower is better"),
    },
}
# The table shows these, and folds the others away.
MAIN_METRICS = (
    *("ndcg", "precision", "recall", "hit_rate", "revenue"),
    *("arp", "aplt", "coverage", "gini"),
)
DISTANCE_TERMS = {
    "distt": Term("DistT", "The route along a list, from first place to last", ",.1f"),
    "distu": Term("DistU", "From the user's midpoint to each listed place, summed", ",.1f"),
}
METRIC_TERMS = {
    key: term
    for terms in (*METRIC_SECTIONS.values(), DISTANCE_TERMS)
    for key, term in terms.items()
}

# The names that stand alone: in tiles, on axes, and in the tables that commands print.
METRIC_TITLES = {
    "coverage": "Catalogue coverage",
    "aplt": "Long tail's share of a list",
    "gini": "Inequality (Gini; 0 is even)",
    "arp": "Popularity of listed items",
    "aclt": "Long-tail items in a list",
    "ndcg": "Accuracy (nDCG)",
    "recall": "Recall",
    "revenue": "Revenue of a user's hits",
    "distu": "Distance from user, km",
}
# What a summary shows of the finished lists, and of the test on held-out events.
SUMMARY_EXPOSURE_METRICS = ("coverage", "aplt", "gini", "arp")
SUMMARY_TEST_METRICS = ("ndcg", "recall", "revenue", "distu")
MODEL_ALONE, FINAL_LISTS = "Model alone", "Final lists"

COUNT_NAMES = {
    "rows": "Rows read",
    "filtered": "Rows filtered out or erased, and guests' rows",
    "rejected": "Rows rejected as unusable",
    "later": "Rows after the date, or unfinished",
    "duplicates": "Exact copies dropped",
    "events": "Events",
    "goals": "Goals among them, such as purchases",
    "interests": "Interests among them, such as views",
    "shown": "Impressions, which are not used",
    "dislikes": "Dislikes among them",
    "users": "Users",
    "users_without_events": "Further users, who are only in the users file",
    "training_events": "Events that the test's model learnt from",
    "training_users": "Users with such events",
    "test_users": "Test users",
    "cold_users": "Test users without a history",
    "truth_pairs": "Held-out pairs of user and item",
    "cold_items": "Held-out items without earlier events",
}


def format_number(value: float, style: str) -> str:
    """Formats a number with a true minus sign."""
    return format(value, style).replace("-", "−")


def format_change(share: float) -> str:
    return format_number(share, "+z,.1%")


RULES_TITLE, GUARANTEES_TITLE = "Merchandising rules", "Guarantees"
CUSTOM_EXPLANATION = "It is your own code."
# Only these settings' values are printed. Others, such as a filter, can hold users' ids.
PRINTABLE_SECTIONS = (
    *("model", "rerank", "guarantees", "k", "depth"),
    *("popularity", "split", "prepare"),
)


def step_name(step: Reranker, with_strength: bool = True) -> str:
    """Returns a name such as "EQNet PageRank (lambda 5)", which tells the step from others."""
    if step.has_budget():
        return f"{step.title}, off"
    settings = []
    if isinstance(step.strength, dict):
        settings += [f"{group} {p:g}" for group, p in step.strength.items()]
    elif with_strength and step.strength is not None:
        settings.append(setting_name(step.strength_name, step.strength))
    settings += [
        f"{key} {value}"
        for key, value in non_default_settings(step).items()
        if key not in ("type", step.strength_name, *step.settings_in_title)
    ]
    return f"{step.title} ({', '.join(settings)})" if settings else step.title


def step_names(recipe: Recipe) -> list[str]:
    """Returns the names of the steps that follow the base lists in the metrics."""
    return [
        *map(step_name, recipe.rerank),
        *([RULES_TITLE] if recipe.rules.has_merchandising else []),
        *([GUARANTEES_TITLE] if recipe.guarantees else []),
    ]


def what_changed_the_lists(recipe: Recipe, with_steps: bool = False) -> str:
    """Names what makes the recipe's lists differ from its base lists, perhaps with each step."""
    reranking = f"Re-ranking with {chain_name(recipe.rerank)}" if with_steps else "Re-ranking"
    after_chain = step_names(recipe)[len(recipe.rerank) :]
    first, *others = [reranking, *after_chain] if recipe.rerank else after_chain or [reranking]
    *earlier, last = first, *map(str.lower, others)
    return f"{', '.join(earlier)} and {last}" if earlier else last


def explanations(recipes: Iterable[Recipe]) -> dict[str, str]:
    """Says in plain words what each model, re-ranker and rule of these recipes does, by name."""
    models: dict[str, str] = {}
    steps: dict[str, str] = {}
    rules: dict[str, str] = {}
    for recipe in recipes:
        models[f"The model {recipe.model.type}"] = recipe.model.explanation or CUSTOM_EXPLANATION
        steps |= {step.title: _step_explanation(step) for step in recipe.rerank}
        if effects := recipe.rules.effects():
            rules[RULES_TITLE] = (
                f"Rules that are set in the pipeline file. They {'; '.join(effects)}."
            )
        if recipe.guarantees:
            rules[GUARANTEES_TITLE] = (
                "Promises about all the lists together, such as a least share for each seller. As "
                "the last step, they replace the entries that cost the least, until they hold."
            )
    if steps or rules:
        models[MODEL_ALONE] = (
            "The model's own top items, which every change on this page counts from. Re-ranking "
            "picks a fairer list from the model's many good candidates."
        )
    return models | steps | rules


def _step_explanation(step: Reranker) -> str:
    text = step.explanation or CUSTOM_EXPLANATION
    if len(step.ladder) < 2:
        return text
    stronger = "larger" if step.ladder[-1] > step.ladder[0] else "smaller"
    return f"{text} The {stronger} its setting {step.strength_name}, the stronger it is."


def long_tail_meaning(settings: Popularity) -> str:
    share = f"{settings.head_share * 100:g}%"
    head = {
        "items": f"the most popular {share} of items",
        "events": f"the most popular items that together have {share} of all users' choices",
    }[settings.head_by]
    if days := settings.recent_head_days:
        return (
            f"The less popular items. An item is in it only if it is outside {head}, both over "
            f"the whole log and in the last {days:,} days."
        )
    return f"The less popular items: all but {head}."


def chain_name(steps: Chain, swept: Reranker | None = None) -> str:
    """Joins the steps' names. `swept` is named without its strength, to stand for a method."""
    return " + ".join(step_name(step, step is not swept) for step in steps)


def setting_name(setting: str, strength: float) -> str:
    return f"{setting} {strength:g}"


def split_name(split: Split, has_times: bool) -> str:
    """Says which events are held out."""
    share = f"{split.fraction * 100:g}%"
    if split.events:
        events = "event" if split.events == 1 else f"{split.events:,} events"
        return f"each user's last {events}" if has_times else f"a random {events} of each user"
    if split.method == "last_per_user" and not has_times:
        return f"a random {share} of each user's events"
    if split.at:
        return f"events from {split.at.isoformat(' ').removesuffix(' 00:00:00')} on"
    if split.days and split.method == "time":
        return "the last day" if split.days == 1 else f"the last {split.days:,} days"
    return {
        "time": f"the newest {share} of events",
        "last_per_user": f"each user's last {share}",
        "random": f"a random {share}",
        "none": "nothing",
    }[split.method]


def trending_meaning(half_life_days: float | None) -> str:
    meaning = "A baseline: the items that the most users have chosen lately."
    if half_life_days is None:
        return f"{meaning} Here they are the same as the most popular items."
    return f"{meaning} Here an event counts half as much after {half_life_days:g} days."


def override_name(override: str) -> str:
    """Returns a `key=value` of `--set`, or only its key if the value could hold a user's id."""
    key = override.partition("=")[0].strip()
    return override if key.partition(".")[0] in PRINTABLE_SECTIONS else key
