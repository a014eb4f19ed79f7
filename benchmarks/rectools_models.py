"""RecTools' turn in `benchmarks.accuracy`. It runs in an environment that lacks Evenhand.

`tune` prints the settings that do best on a fold, and `recommend` the lists under given settings.
A fold is a folder with `events.csv` (its training events) and `truth.csv`.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRanker
from implicit.als import AlternatingLeastSquares
from implicit.nearest_neighbours import CosineRecommender
from rectools import Columns
from rectools.dataset import Dataset
from rectools.metrics import NDCG
from rectools.model_selection import LastNSplitter, TimeRangeSplitter
from rectools.models import (
    EASEModel,
    ImplicitALSWrapperModel,
    ImplicitItemKNNWrapperModel,
    PopularModel,
)
from rectools.models.base import ModelBase
from rectools.models.ranking import (
    CandidateGenerator,
    CandidateRankingModel,
    CatBoostReranker,
    PerUserNegativeSampler,
)

K, CANDIDATES = 10, 50
# EASE is cubic in items, so it gets the most popular ones: a quarter more than Evenhand's.
EASE_ITEMS = 5_000
PENALTIES = (50, 300, 1_500)
BOOSTERS = {"classifier": CatBoostClassifier, "ranker": CatBoostRanker}
# A booster, and how many misses it is shown for each user.
SECOND_STAGES = (("classifier", 5), ("classifier", 40), ("ranker", 10))


@dataclass
class Source:
    """A model that reads each user's latest event at an item, and is fitted once for each log."""

    make: Callable[[], ModelBase]
    items: int | None = None
    counts: bool = False
    fits: dict[int, tuple[ModelBase, Dataset]] = field(default_factory=dict)

    def fit(self, dataset: Dataset) -> None:
        events = dataset.get_raw_interactions()
        if len(events) in self.fits:
            return
        weight = "sum" if self.counts else "max"
        pairs = events.groupby(Columns.UserItem, as_index=False).agg(
            {Columns.Weight: weight, Columns.Datetime: "max"}
        )
        head = pairs[Columns.Item].value_counts().index[: self.items]
        own = Dataset.construct(pairs[pairs[Columns.Item].isin(head)])
        self.fits[len(events)] = self.make().fit(own), own

    def recommend(self, dataset: Dataset, **asked) -> pd.DataFrame:
        model, own = self.fits[len(dataset.interactions.df)]
        return model.recommend(dataset=own, **asked | {"on_unsupported_targets": "ignore"})


def ease(penalty: float) -> Source:
    return Source(lambda: EASEModel(penalty), EASE_ITEMS)


def als() -> ModelBase:
    return ImplicitALSWrapperModel(
        AlternatingLeastSquares(32, 20, 3, num_threads=1, random_state=0)
    )


def neighbours(count: int) -> ModelBase:
    return ImplicitItemKNNWrapperModel(CosineRecommender(count))


def popular(days: int) -> Source:
    return Source(lambda: PopularModel(period=timedelta(days), add_cold=True))


class Fold:
    def __init__(self, folder: Path, days: int | None, repeats: bool) -> None:
        events = pd.read_csv(folder / "events.csv", parse_dates=[Columns.Datetime])
        self.dataset = Dataset.construct(events.assign(weight=1))
        self.truth = pd.read_csv(folder / "truth.csv")
        self.days, self.repeats = days, repeats
        self.fallback = popular(days or 100_000)
        self.sources = [
            Source(als),
            Source(lambda: neighbours(100)),
            *map(popular, (2, 7, 28, 100_000)),
        ]
        if repeats:
            # An item's one neighbour is itself, so this offers users what they take most often.
            self.sources.append(Source(lambda: neighbours(1), counts=True))

    def two_stages(self, first: Source, booster: str, misses: int) -> CandidateRankingModel:
        unseen = {"filter_already_seen": not self.repeats}
        trees = BOOSTERS[booster](
            iterations=200, learning_rate=0.1, random_seed=0, silent=True, allow_writing_files=False
        )
        return CandidateRankingModel(
            [CandidateGenerator(x, CANDIDATES, True, True) for x in (first, *self.sources)],
            TimeRangeSplitter(f"{self.days}D", **unseen) if self.days else LastNSplitter(K),
            CatBoostReranker(trees),
            # Given a number for a seed, it would draw the same places of every user's candidates.
            PerUserNegativeSampler(misses, np.random.default_rng(0)),
        )

    def lists(self, model: Source | ModelBase) -> pd.DataFrame:
        """Each test user's list. As in Evenhand, popular items fill a short one."""
        asked = {"users": self.truth[Columns.User].unique(), "dataset": self.dataset, "k": K}
        parts = []
        for each in (model, self.fallback):
            each.fit(self.dataset)
            parts.append(each.recommend(**asked, filter_viewed=not self.repeats))
        rows = pd.concat(parts).drop_duplicates(Columns.UserItem).groupby(Columns.User).head(K)
        return rows.assign(rank=rows.groupby(Columns.User).cumcount().to_numpy() + 1)

    def ndcg(self, model: Source | ModelBase) -> float:
        return NDCG(K, divide_by_achievable=True).calc(self.lists(model), self.truth)


def tune(fold: Fold) -> dict:
    sources = {penalty: ease(penalty) for penalty in PENALTIES}
    penalty = max(sources, key=lambda each: fold.ndcg(sources[each]))
    second = max(SECOND_STAGES, key=lambda x: fold.ndcg(fold.two_stages(sources[penalty], *x)))
    return {"penalty": penalty, "second_stage": second}


def recommend(fold: Fold, penalty: float, second_stage: tuple[str, int]) -> dict:
    first = ease(penalty)
    models = {"ease": first, "two stages": fold.two_stages(first, *second_stage)}
    return {
        name: fold.lists(model).groupby(Columns.User)[Columns.Item].agg(list).to_dict()
        for name, model in models.items()
    }


if __name__ == "__main__":
    job, folder, protocol, settings = sys.argv[1:]
    given = Fold(Path(folder), **json.loads(protocol))
    print(json.dumps({"tune": tune, "recommend": recommend}[job](given, **json.loads(settings))))
