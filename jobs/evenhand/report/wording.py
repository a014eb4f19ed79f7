"""Settings in words."""

from collections.abc import Iterable

from evenhand.config.wording import stated
from evenhand.dataset.settings import Popularity, Split
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Chain, Reranker
from evenhand.report.glossary import MODEL_ALONE

RULES_TITLE = "Merchandising rules"
# What each rule that arranges lists does.
RULE_EFFECTS = {
    "max_per": "limit how many items of one kind a list holds",
    "max_twins": "limit how many items with nearly the same title a list holds",
    "pin": "pin items to fixed places",
    "boost": "move chosen items up or down",
    "new_items": "reserve places for new items",
}
OWN_CODE = "It is your own code."
# Only these settings' values are printed. Others, such as a filter, can hold users' ids.
METHOD_SECTIONS = ("model", "rerank", "popularity", "split", "prepare", "k", "depth")


def step_name(step: Reranker, with_strength: bool = True) -> str:
    """A name such as "EQNet PageRank (lambda 5)". Steps that differ have different names."""
    if step.has_budget():
        return f"{step.title}, off"
    settings = []
    if isinstance(step.strength, dict):
        settings += [f"{group} {p:g}" for group, p in step.strength.items()]
    elif with_strength and step.strength is not None:
        settings.append(setting_name(step.strength_name, step.strength))
    settings += [
        f"{key} {value}"
        for key, value in stated(step).items()
        if key not in ("type", step.strength_name, *step.in_title)
    ]
    return f"{step.title} ({', '.join(settings)})" if settings else step.title


def step_names(recipe: Recipe) -> list[str]:
    """The names of the steps that follow the base lists in the metrics."""
    return [*map(step_name, recipe.rerank), *([RULES_TITLE] if recipe.rules.arranges_lists else [])]


def cause_name(recipe: Recipe, with_steps: bool = False) -> str:
    """What makes the recipe's lists differ from its base lists, perhaps with the steps' names."""
    reranking = f"Re-ranking with {chain_name(recipe.rerank)}" if with_steps else "Re-ranking"
    if not recipe.rules.arranges_lists:
        return reranking
    return f"{reranking} and merchandising rules" if recipe.rerank else RULES_TITLE


def explanations(recipes: Iterable[Recipe]) -> dict[str, str]:
    """Says in plain words what each model, re-ranker and rule of these recipes does, by name."""
    models: dict[str, str] = {}
    steps: dict[str, str] = {}
    rules: dict[str, str] = {}
    for recipe in recipes:
        models[f"The model {recipe.model.type}"] = recipe.model.explanation or OWN_CODE
        steps |= {step.title: _step_explanation(step) for step in recipe.rerank}
        if effects := [text for name, text in RULE_EFFECTS.items() if getattr(recipe.rules, name)]:
            rules[RULES_TITLE] = f"The pipeline file's own demands. They {'; '.join(effects)}."
    if steps or rules:
        models[MODEL_ALONE] = (
            "The model's own top items, which every change on this page counts from. Re-ranking "
            "picks a fairer list from the model's many good candidates."
        )
    return models | steps | rules


def _step_explanation(step: Reranker) -> str:
    text = step.explanation or OWN_CODE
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
    """The steps' names, joined. That of `swept` has no strength, which names a whole method."""
    return " + ".join(step_name(step, step is not swept) for step in steps)


def setting_name(setting: str, strength: float) -> str:
    return f"{setting} {strength:g}"


def split_name(split: Split, has_times: bool) -> str:
    share = f"{split.fraction * 100:g}%"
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
    meaning = "A yardstick: the items that the most users have chosen lately."
    if half_life_days is None:
        return f"{meaning} Here they are the same as the most popular items."
    return f"{meaning} Here an event counts half as much after {half_life_days:g} days."


def override_name(override: str) -> str:
    """A `key=value` of `--set`, or only its key where the value could hold a user's id."""
    key = override.partition("=")[0].strip()
    return override if key.partition(".")[0] in METHOD_SECTIONS else key
