"""Fits `auto` on a fold: gathers examples from earlier windows, and decides what orders lists."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
from pyspark.sql import DataFrame

from evenhand.dataset.training import Training, Window
from evenhand.models.auto.candidates import VOTES, CandidateGenerator, group_of, unit_rows
from evenhand.models.auto.examples import RETURNING, Examples, examples_of
from evenhand.models.auto.features import item_features
from evenhand.models.auto.forest import Forest
from evenhand.models.auto.model import (
    BLEND,
    INTEREST,
    INTEREST_HALF_LIFE_DAYS,
    RANKER,
    Auto,
    Diagnostics,
)
from evenhand.models.auto.scorer import AutoScorer
from evenhand.models.base import Fitted
from evenhand.models.repeat import InterestScorer
from evenhand.spark.ragged import Array

# From one window alone, trees would learn which items happened to sell in it.
MIN_WINDOWS, MAX_WINDOWS = 2, 4
# Further windows are added until they hold this many users who took a candidate.
ENOUGH_USERS = 500
# With fewer such users, trees learn mostly noise.
MIN_USERS = 100
# Where the test fold has a ranker, another fold learns one too from as few as this.
MIN_USERS_TO_FOLLOW = 25
# A source takes over if it leads by so many standard errors.
CLEAR_LEAD = 1.5


@dataclass(frozen=True)
class Decision:
    """What orders the lists of one fold, and the ranker's trees if they do."""

    diagnostics: Diagnostics
    forest: Forest | None = None


def fit(model: Auto, training: Training) -> Fitted:
    decision = _decision(model, training)
    proposer, states = fitted_sources(model, training)
    method = decision.diagnostics.method
    scorer = AutoScorer(proposer, decision.forest, method if method in proposer.sources else None)
    warnings = () if method == RANKER else (decision.diagnostics.sentence,)
    return Fitted(scorer, states, diagnostics=decision.diagnostics, warnings=warnings)


def _decision(model: Auto, training: Training) -> Decision:
    """The test fold chooses the method and the others follow, so its figures hold for them too."""

    def decide() -> Decision:
        if (test_training := training.test_training()) is None:
            return _from_windows(model, training)
        tested = _decision(model, test_training)
        if tested.diagnostics.method != RANKER:
            return tested
        return _from_windows(model, training, must_rank=True)

    return training.cached(f"decision of {model.key}", decide)


def _from_windows(model: Auto, training: Training, must_rank: bool = False) -> Decision:
    """Learns a ranker from the fold's windows if it can, and picks the method that does best."""
    windows = labelled_windows(model, training)
    if not windows:
        sentence = (
            "auto blends its sources equally: no user has events on both sides of an earlier "
            "split, so there is nothing for a ranker to learn from."
        )
        return Decision(Diagnostics(method=BLEND, sentence=sentence))

    examples = Examples.pooled(windows)
    by_user = {name: x for name, x in examples.ndcg.items() if name == group_of(name)}
    by_user[BLEND] = examples.ndcg_by(examples.features[examples.names.index(VOTES)])
    forest, usual, reliance = None, BLEND, {}
    if examples.users_with_hits >= (MIN_USERS_TO_FOLLOW if must_rank else MIN_USERS):
        from evenhand.models.auto.ranker import learn

        ranker = learn(examples)
        by_user[RANKER] = examples.ndcg_by(ranker.unseen_scores)
        forest, usual = ranker.forest, RANKER
        reliance = _shares_by_group(examples.names, ranker.gains)
    chosen = RANKER if must_rank and usual == RANKER else choose(by_user, usual)
    account = Diagnostics(
        method=chosen,
        sentence=_sentence(chosen, usual, examples.users_with_hits, training.now is not None),
        windows=len(windows),
        users=len(examples.keys),
        ndcg={name: float(each.mean()) for name, each in by_user.items()},
        feature_importance=reliance if chosen == RANKER else {},
    )
    return Decision(account, forest if chosen == RANKER else None)


def labelled_windows(model: Auto, training: Training) -> list[Examples]:
    """The examples of the newest windows of the training events, until there are enough."""

    def examples(window: Window) -> Examples | None:
        if window.training.histories.where(RETURNING).isEmpty():
            return None
        return examples_of(window, *fitted_sources(model, window.training))

    found: list[Examples] = []
    for window in islice(training.windows(), MAX_WINDOWS):
        if own := window.training.cached(model.key, partial(examples, window)):
            found.append(own)
        if (
            len(found) >= MIN_WINDOWS
            and sum(each.users_with_hits for each in found) >= ENOUGH_USERS
        ):
            break
    return found


def fitted_sources(
    model: Auto, training: Training
) -> tuple[CandidateGenerator, tuple[DataFrame, ...]]:
    """The sources as fitted on these events, and the `per_user` states that they read."""
    fitted = {name: training.fit(each) for name, each in model.sources(training.repeats).items()}
    factors = fitted["als"].item_factors
    assert factors is not None
    scorers = {name: each.scorer for name, each in fitted.items()}
    if "goals" in training.histories.columns:
        scorers[INTEREST] = InterestScorer.of(INTEREST_HALF_LIFE_DAYS, training.catalogue.pop)
    proposer = CandidateGenerator(
        scorers,
        training.cached("item_features", partial(item_features, training)),
        unit_rows(factors),
        training.now,
        training.repeats,
    )
    return proposer, tuple(state for each in fitted.values() for state in each.per_user)


def choose(ndcg: Mapping[str, Array], usual: str) -> str:
    """The `usual` way to order lists, unless another has a clear lead in these users' nDCG."""
    best = max(ndcg, key=lambda name: ndcg[name].mean())
    lead = ndcg[best] - ndcg[usual]
    return best if lead.sum() > CLEAR_LEAD * np.sqrt(lead @ lead) else usual


def _shares_by_group(names: list[str], gains: Array) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for name, gain in zip(names, gains, strict=True):
        totals[group_of(name)] += gain
    return {group: float(gain / gains.sum()) for group, gain in totals.most_common() if gain}


def _sentence(chosen: str, usual: str, users_with_hits: int, has_times: bool) -> str:
    if chosen == RANKER:
        sentence = "auto orders its sources' candidates with a learned ranker."
        timeless = " The log has no times, so it knows nothing of trends or of what came last."
        return sentence + ("" if has_times else timeless)
    does = "blends its sources equally" if chosen == BLEND else f"uses {chosen} alone"
    if usual == RANKER:
        return f"auto {does}: on held-out events, that did clearly better than its ranker."
    few = (
        f"auto {does}: a ranker needs {MIN_USERS} users who took a candidate in the held-out "
        f"windows, and there are {users_with_hits}."
    )
    return few if chosen == BLEND else f"{few} That source did clearly better than a blend."
