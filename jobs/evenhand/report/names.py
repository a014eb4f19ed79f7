"""Settings in words."""

from evenhand.config.recipe import Recipe
from evenhand.config.rerank import Chain, Reranker
from evenhand.config.training import Split
from evenhand.config.wording import stated

SYMBOLS = {"lambda": "λ", "eta": "η"}
# Only these settings' values are printed. Others, such as a filter, can hold users' ids.
METHOD_SECTIONS = ("model", "rerank", "popularity", "split", "prepare", "k", "depth")


def step_name(step: Reranker, with_strength: bool = True) -> str:
    """A name such as "EQNet PageRank λ 5". Steps that differ have different names."""
    name = step.title
    if step.tunes():
        return f"{name}, off"
    if isinstance(step.strength, dict):
        name += " " + ", ".join(f"{group} {p:g}" for group, p in step.strength.items())
    elif with_strength and step.strength is not None:
        name += f" {setting_name(step.strength_name, step.strength)}"
    others = [
        f"{key} {value}"
        for key, value in stated(step).items()
        if key not in ("type", step.strength_name, *step.in_title)
    ]
    return f"{name} ({', '.join(others)})" if others else name


def step_names(recipe: Recipe) -> list[str]:
    """The names of the steps that follow the base lists in the metrics."""
    return [*map(step_name, recipe.rerank), *(["Rules"] if recipe.rules.arranges else [])]


def cause_name(recipe: Recipe) -> str:
    """What makes the recipe's lists differ from its base lists."""
    if not recipe.rules.arranges:
        return "Re-ranking"
    return "Re-ranking with the rules" if recipe.rerank else "Applying the rules"


def chain_name(steps: Chain, swept: Reranker | None = None) -> str:
    """The steps' names, joined. That of `swept` has no strength, which names a whole method."""
    return " + ".join(step_name(step, step is not swept) for step in steps)


def setting_name(setting: str, strength: float) -> str:
    return f"{SYMBOLS.get(setting, setting)} {strength:g}"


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


def trend_name(half_life_days: float | None) -> str:
    if half_life_days is None:
        return "the same as popular"
    return f"visits halve every {half_life_days:g} days"


def override_name(override: str) -> str:
    """A `key=value` of `--set`, or only its key where the value could hold a user's id."""
    key = override.partition("=")[0].strip()
    return override if key.partition(".")[0] in METHOD_SECTIONS else key
