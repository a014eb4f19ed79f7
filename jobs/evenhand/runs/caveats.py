"""What a run has to say about how far its figures can be trusted."""

from collections.abc import Iterator

import pandas as pd

from evenhand.config.pipeline import Pipeline
from evenhand.dataset.outliers import outlier_items, outlier_users_warning
from evenhand.dataset.stats import FoldStats
from evenhand.models.reasons import EXPLAINED_MODELS
from evenhand.recommend.shelves import IMPERSONAL_MODELS, USER

PAPERS_FILTERS = ("k_core", "min_user_events", "require_location")


def protocol_caveats(pipeline: Pipeline) -> Iterator[str]:
    """Where what is measured is not what will be published."""
    if not pipeline.source.has_times:
        yield (
            "The log has no times. Any events that are held out are drawn by lot, so the metrics "
            "show no power to foresee and will be higher than in use. Repeated rows count once, "
            "and PageRank has no order of events to go by."
        )
    split = pipeline.split
    if split.days and (split.at or split.method in ("last_per_user", "random")):
        setting = "split.at" if split.at else f"split.method: {split.method}"
        yield f"What is held out follows {setting}, and not split.days."
    filters = [f"prepare.{name}" for name in PAPERS_FILTERS if getattr(pipeline.prepare, name)]
    if filters and pipeline.split.method != "none":
        yield (
            f"The metrics leave out the events removed by {' and '.join(filters)}, as papers do. "
            "The published lists count them as seen, and leave removed users to rules.fallback."
        )


def reason_caveats(pipeline: Pipeline) -> Iterator[str]:
    """Names the personal models whose scores cannot be traced to items of the history."""
    shelves = (shelf for shelf in pipeline.shelves.values() if shelf.for_ == USER)
    models = [pipeline.model, *(shelf.recipe(pipeline).model for shelf in shelves)]
    for model in models if pipeline.reasons else ():
        if not any(part.type in (*EXPLAINED_MODELS, *IMPERSONAL_MODELS) for part in model.parts()):
            yield (
                f"The model {model.type} gives no reasons, so `because` is empty for its items. "
                f"These do: auto, {', '.join(EXPLAINED_MODELS)}."
            )


def outsized_caveats(census: FoldStats, described: pd.DataFrame) -> Iterator[str]:
    """Warns of the users and items of the final fold that hold too much of it."""
    users_events = [events for _, events in census.outlier_users]
    total = int(census.counted.sum()) + sum(users_events)
    if users_events:
        yield (
            f"{outlier_users_warning(users_events, total)} Nor do they move the split. "
            "If this is no real user, leave the id out with source.filter."
        )
    for item in outlier_items(census.counted):
        if described["allowed"][item]:
            events = census.counted[item]
            yield (
                f"The item “{described['id'][item]}” holds {events / total:.0%} of the events "
                f"({events:,}), as a fee or a placeholder for missing ids would. If it is no real "
                "item, leave it out with source.filter, or add it to rules.block."
            )
