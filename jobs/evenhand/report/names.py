"""Settings in words."""

from evenhand.config.compare import describe
from evenhand.config.models import Hybrid
from evenhand.config.pipeline import Pipeline
from evenhand.config.rerank import ByModel, EqNet, Step, Steps
from evenhand.config.training import Split

METHODS = {"eqnet": "EQNet", "fair": "FA*IR", "xquad": "xQuAD"}
SIGNALS = {"popcount": "PopCount", "pagerank": "PageRank"}
SYMBOLS = {"lambda": "λ", "eta": "η"}
# Only these settings' values are printed. Others, such as a filter, can hold users' ids.
METHOD_SECTIONS = ("model", "rerank", "popularity", "split", "prepare", "k", "depth")


def step_name(step: Step, with_strength: bool = True) -> str:
    """Such as "EQNet PageRank λ 5". Steps that differ have different names."""
    name = METHODS.get(step.type, step.type.capitalize())
    if isinstance(step, EqNet):
        name += f" {SIGNALS[step.signal]}"
    if isinstance(step, ByModel):
        name = f"By {describe(step.model)}"
    if step.strength is None:
        return f"{name}, off"
    if isinstance(step.strength, dict):
        name += " " + ", ".join(f"{group} {p:g}" for group, p in step.strength.items())
    elif with_strength:
        name += f" {setting_name(step.strength_name, step.strength)}"
    others = [
        f"{key} {value}"
        for key, value in step.model_dump(exclude_defaults=True).items()
        if key not in (step.strength_name, "signal", "model")
    ]
    return f"{name} ({', '.join(others)})" if others else name


def chain_name(steps: Steps, swept: Step | None = None) -> str:
    """Without the strength of `swept`, it names a method."""
    return " + ".join(step_name(step, step is not swept) for step in steps)


def setting_name(setting: str, strength: float) -> str:
    return f"{SYMBOLS.get(setting, setting)} {strength:g}"


def model_name(pipeline: Pipeline) -> str:
    if isinstance(pipeline.model, Hybrid):
        return " + ".join(f"{x.weight:g} × {x.model.type}" for x in pipeline.model.models)
    factors = getattr(pipeline.model, "factors", None)
    return pipeline.model.type + (f", {factors} factors" if factors else "")


def split_name(split: Split, has_times: bool) -> str:
    share = f"{split.fraction * 100:g}%"
    if split.method == "last_per_user" and not has_times:
        return f"a random {share} of each user's events"
    if split.at:
        return f"events from {split.at.isoformat(' ').removesuffix(' 00:00:00')} on"
    return {
        "time": f"the newest {share} of events",
        "last_per_user": f"each user's last {share}",
        "random": f"a random {share}",
        "none": "nothing",
    }[split.method]


def override_name(override: str) -> str:
    """A `key=value` of `--set`, or only its key."""
    key = override.partition("=")[0].strip()
    return override if key.partition(".")[0] in METHOD_SECTIONS else key
