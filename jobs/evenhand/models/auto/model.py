"""The model `auto`: its settings, how it chooses the method that orders lists, and its scorer.

The pipeline's `split` is applied again to a fold's training events, up to four times. Each held-out
period is a *window*, and gives the ranker its labels. The windows are the run's earlier folds, so
fits are shared: with two windows, a night fits each model four times, or five with a budget.

The method is the ranker, except in these cases, which give a warning:
- No user has events on both sides of a split: the models' votes decide, which is called the blend.
- Under `MIN_USERS` users had a hit: the blend, unless one model has a `CLEAR_LEAD` over it.
- One model or the blend has a `CLEAR_LEAD` over the cross-validated ranker: that one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ConfigDict, Field

from evenhand.dataset.training import EarlierFold, Exclusions, Training
from evenhand.deferred import np, sparse, special
from evenhand.errors import InputError
from evenhand.models.als import Als
from evenhand.models.auto.candidates import (
    CANDIDATES,
    INTEREST,
    PEERS,
    PER_MODEL,
    TRENDING,
    CandidateGenerator,
    CandidateSet,
    group_of,
    unit_rows,
)
from evenhand.models.auto.content import CONTENT, ContentScorer
from evenhand.models.auto.features import (
    Features,
    common_types,
    item_features,
    mean_of_best,
    relative_prices,
)
from evenhand.models.auto.graph_features import GraphFeatures
from evenhand.models.auto.peers import PeersScorer, fit_peers
from evenhand.models.base import AnyModel, Fitted, Model
from evenhand.models.ease import Ease
from evenhand.models.graph import Graph
from evenhand.models.reasons import Reasons, explain, explain_by_strongest
from evenhand.models.repeat import InterestScorer, Repeat
from evenhand.models.search import (
    Search,
    SearchRequest,
    ShortlistSearch,
    TopItems,
    search_for,
    users_per_slice,
)
from evenhand.models.sequence import Sequence
from evenhand.models.solvers.sparse_scorers import SparseTableScorer
from evenhand.models.topk import cut_with_reserves, scores_at, top_k, top_k_sparse
from evenhand.models.trending import Trending
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from evenhand.models.auto.ranker import Examples, Ranker

# Those besides `als`. A name with a slash is a variant, which shares the fit of its model.
CANDIDATE_MODELS: dict[str, Model] = {TRENDING: Trending(), "ease": Ease(), "graph": Graph()}
_sequence = partial(Sequence, window=5, decay=1.0)
# These read the order of events, so a log without times does without them.
ORDERED_MODELS: dict[str, Model] = {
    "ease/all": Ease(half_life_items="never"),
    "ease/last": Ease(half_life_items=1.0),
    "sequence": _sequence(direction="forward", half_life_items=3.0),
    "sequence/recent": _sequence(direction="forward", half_life_items=1.0),
    "sequence/last": _sequence(direction="forward", half_life_items=0.1),
    "sequence/before": _sequence(direction="backward", half_life_items=5.0),
    "sequence/before_last": _sequence(direction="backward", half_life_items=1.0),
}
# Descriptions of the candidate models that only some logs have, and that are no `Model`.
EXPLANATIONS = {
    INTEREST: "Offers what the user has lately shown interest in.",
    CONTENT: "Offers items with the same brand, category or other values as those of the history.",
    PEERS: "Offers what is trending among users with the same attributes.",
}
INTEREST_HALF_LIFE_DAYS = 7.0
FITS_AT_ONCE = 2
# The two methods that combine all models: the learned ranker, and the sum of the models' votes.
RANKER, BLEND = "ranker", "blend"
# The diagnostics and the features use these names, so no extra model may have them.
RESERVED_NAMES = (RANKER, BLEND, *EXPLANATIONS, "item", "user")

# From one window alone, a ranker would learn which items happened to sell in it.
MIN_WINDOWS, MAX_WINDOWS = 2, 4
# Further windows are added until they hold this many users with a hit among their candidates.
ENOUGH_USERS = 500
# With fewer such users, a ranker learns mostly noise.
MIN_USERS = 100
# If the test fold chose the ranker, the other folds need only this many, so that they use it too.
MIN_USERS_IF_TEST_FOLD_RANKS = 25
# Another method replaces the default one if it leads by so many standard errors.
CLEAR_LEAD = 1.5

# Where one model orders the lists, the votes add this much, to order what it does not score.
TIE_BREAK = 1e-6
# `auto` has a fixed cost for each slice of users, and holds thousands of scores for each user.
AUTO_SLICE_USERS, AUTO_SLICE_SCORES = 500, 8_000_000


class Auto(Model):
    """Several models propose candidates, and a learned ranker orders them. It needs no settings.

    Its candidate models are `als`, `trending`, `ease` and `graph`; `sequence` in a log with times;
    `repeat` if `rules.repeats` is set; and in a log with interests, the items that the user has
    recently looked at. It also learns from each event type, the items' columns and prices, and the
    users' attributes, and passes over those that tell nothing. With too little to learn from, or if
    something simpler does clearly better, it uses that and warns.
    """

    explanation = "Gathers suggestions from several models, and learns how best to combine them."
    reads_times = reads_types = reads_user_attributes = True
    lists_for = ("user",)
    gives_reasons = True

    type: Literal["auto"] = "auto"
    input: Literal["binary", "counts"] = "binary"
    """The `input` of its candidate model `als`."""
    extra_sources: tuple[AnyModel, ...] = ()
    """Further models that propose candidates, such as a geographic model or a custom one. One that
    scores every item makes a wide catalogue slower."""
    money: float = Field(0.0, ge=0, le=2)
    """Ranks by the chance of a hit × the item's price to this power, which trades nDCG for revenue.
    1 is the expected revenue. It needs `source.columns.price` or `items.columns.price`, and an item
    without a price counts as of the median one. `evenhand compare` shows what each value buys."""

    def candidate_models(self, repeats: bool, has_times: bool = True) -> dict[str, Model]:
        """Returns the models by name. An extra one whose name is taken gets a number."""
        members = {"als": Als(input=self.input), **CANDIDATE_MODELS}
        members |= ORDERED_MODELS if has_times else {}
        members |= {"repeat": Repeat()} if repeats else {}
        for number, model in enumerate(self.extra_sources, 1):
            name = model.short_name
            members[f"{name}_{number}" if name in (*members, *RESERVED_NAMES) else name] = model
        return members

    def parts(self) -> list[Model]:
        members = [self.with_money(0)] if self.money else self.candidate_models(True).values()
        return [self, *(part for member in members for part in member.parts())]

    def with_money(self, money: float) -> Auto:
        return self.model_copy(update={"money": float(money)})

    @property
    def needs_repeats(self) -> bool:
        return any(model.needs_repeats for model in self.extra_sources)

    def candidate_model_explanations(self, repeats: bool) -> dict[str, str]:
        members = self.candidate_models(repeats).items()
        explanations = {name: model.explanation for name, model in members if model.explanation}
        return explanations | EXPLANATIONS

    def fit(self, training: Training) -> Fitted:
        if self.money:
            return self._fit_for_money(training)
        diagnostics, ranker = _decide(self, training)
        generator, states = fit_candidate_models(self, training)
        if diagnostics.method not in (RANKER, BLEND, *generator.scorers):
            sentence = (
                f"auto blends its models equally: {diagnostics.method} did best on earlier "
                "events, but the columns that it reads no longer predict what users take."
            )
            diagnostics = diagnostics.model_copy(update={"method": BLEND, "sentence": sentence})
        method = diagnostics.method
        scorer = AutoScorer(generator, ranker, method if method in generator.scorers else None)
        warnings = () if method == RANKER else (diagnostics.sentence,)
        return Fitted(scorer, states, diagnostics=diagnostics, warnings=warnings)

    def _fit_for_money(self, training: Training) -> Fitted:
        """Returns the fit that all values of `money` share, with the prices in its scorer."""
        if (prices := training.catalogue.prices) is None:
            raise InputError(
                "model.money needs prices, and no item has one above 0. Name their column in "
                "source.columns.price or items.columns.price."
            )
        fitted = training.fit(self.with_money(0))
        assert isinstance(fitted.scorer, AutoScorer)
        scorer = replace(fitted.scorer, price_factors=relative_prices(prices) ** self.money)
        return replace(fitted, scorer=scorer)


class Diagnostics(BaseModel):
    """What `auto` chose and measured on one fold, for the report, the manifest and MLflow."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    method: str
    """What orders the lists: `RANKER`, `BLEND`, or the model of this name."""
    sentence: str
    """Why, in words."""
    windows: int = 0
    """The number of windows that it learnt from."""
    users: int = 0
    """The number of users, sampled from those, on whom the methods were measured."""
    ndcg: dict[str, float] = {}
    """Of each model, the blend and the ranker, for those users. The ranker's is cross-validated
    over users but not over days, so it can flatter."""
    feature_importance: dict[str, float] = Field({}, alias="reliance")
    """How much the ranker's loss rises without each group of features, as shares of the sum."""


def warnings_for_folds(by_fold: Mapping[str, Diagnostics]) -> list[str]:
    """Warns of each fold whose method is not that of the newest fold, which comes first.

    The folds follow the test fold's method, but the oldest may have too few users for a ranker.
    """
    if not by_fold:
        return []
    newest = next(iter(by_fold.values()))
    return [
        f"On the {fold} fold, auto's method is {other.method} and not {newest.method}, so what was "
        "measured there may not hold for these lists."
        for fold, other in by_fold.items()
        if other.method != newest.method
    ]


def _decide(model: Auto, training: Training) -> tuple[Diagnostics, Ranker | None]:
    """Returns the method that orders this fold's lists, and the ranker if that is the method.

    The test fold chooses the method and the other folds follow it, so that its metrics describe the
    published lists. A young log thus gets its ranker one window later than it could. Each fold
    learns its own ranker, so the one behind the metrics has not seen the test events.
    """

    def decide() -> tuple[Diagnostics, Ranker | None]:
        if (test_training := training.test_training()) is None:
            return _learn_from_windows(model, training)
        tested, _ = _decide(model, test_training)
        if tested.method != RANKER:
            return tested, None
        return _learn_from_windows(model, training, must_rank=True)

    return training.cached(f"decision of {model.key}", decide)


def _learn_from_windows(
    model: Auto, training: Training, must_rank: bool = False
) -> tuple[Diagnostics, Ranker | None]:
    """Learns a ranker from the fold's windows if it can, and picks the method that does best."""
    from evenhand.models.auto.ranker import Examples, train_ranker

    windows = window_examples(model, training)
    if not windows:
        sentence = (
            "auto blends its models equally: no user has events on both sides of an earlier "
            "split, so there is nothing for a ranker to learn from."
        )
        return Diagnostics(method=BLEND, sentence=sentence), None

    examples = Examples.pooled(windows)
    # Each method's nDCG for each user. A variant is no method of its own.
    ndcg = {name: values for name, values in examples.ndcg.items() if name == group_of(name)}
    ndcg[BLEND] = examples.ndcg_by_votes()
    ranker, default = None, BLEND
    importance: dict[str, float] = {}
    if examples.users_with_hits >= (MIN_USERS_IF_TEST_FOLD_RANKS if must_rank else MIN_USERS):
        ranker, out_of_fold_scores, importance = train_ranker(examples, bool(training.horizon))
        ndcg[RANKER], default = examples.ndcg_by(out_of_fold_scores), RANKER
    method = RANKER if must_rank and default == RANKER else choose_method(ndcg, default)
    diagnostics = Diagnostics(
        method=method,
        sentence=_sentence(method, default, examples.users_with_hits, training.now is not None),
        windows=len(windows),
        users=int(examples.is_measured.sum()),
        ndcg={name: float(values.mean()) for name, values in ndcg.items()},
        feature_importance=importance if method == RANKER else {},
    )
    return diagnostics, ranker if method == RANKER else None


def window_examples(model: Auto, training: Training) -> list[Examples]:
    """Returns the examples of the newest windows of the training events, until there are enough.

    A window's models and features come from the events before it, so no label leaks into them.
    """
    from evenhand.models.auto.ranker import examples_of

    def make_examples(window: EarlierFold) -> Examples | None:
        if window.training.histories.where("size(history) > 0 and size(truth) > 0").isEmpty():
            return None
        return examples_of(window, *fit_candidate_models(model, window.training))

    by_window: list[Examples] = []
    for window in islice(training.windows(), MAX_WINDOWS):
        if examples := window.training.cached(model.key, partial(make_examples, window)):
            by_window.append(examples)
        users_with_hits = sum(examples.users_with_hits for examples in by_window)
        if len(by_window) >= MIN_WINDOWS and users_with_hits >= ENOUGH_USERS:
            break
    return by_window


def fit_candidate_models(
    model: Auto, training: Training
) -> tuple[CandidateGenerator, tuple[DataFrame, ...]]:
    """Fits the models on these events. Also returns the `per_user` states that they read."""
    members = model.candidate_models(training.repeats, training.now is not None)
    # A fit spends much of its time on one core. Variants wait, since they share their model's fit.
    built_in = (member for member in members.values() if member not in model.extra_sources)
    with ThreadPoolExecutor(FITS_AT_ONCE) as pool:
        list(pool.map(training.fit, {x.parts()[-1].key: x.parts()[-1] for x in built_in}.values()))
    fitted = {name: training.fit(member) for name, member in members.items()}
    factors = fitted["als"].item_factors
    assert factors is not None
    scorers = {name: member.scorer for name, member in fitted.items()}
    if "goals" in training.histories.columns:
        scorers[INTEREST] = InterestScorer.of(INTEREST_HALF_LIFE_DAYS, training.catalogue.pop)
    unit_factors = unit_rows(factors)
    further_features: list[Callable[[Block, Ragged], Features]] = []
    if content := ContentScorer.of(training.catalogue, unit_factors):
        scorers[CONTENT] = content
        further_features.append(content.features)
    if peers := fit_peers(training):
        assert isinstance(peers.scorer, PeersScorer)
        fitted[PEERS], scorers[PEERS] = peers, peers.scorer
        further_features.append(peers.scorer.features)
    if training.now is None:
        graph = scorers["graph"]
        assert isinstance(graph, SparseTableScorer)
        further_features.append(GraphFeatures(graph.table, training.catalogue.pop))
    generator = CandidateGenerator(
        scorers,
        training.cached("item_features", partial(item_features, training)),
        unit_factors,
        training.now,
        training.repeats,
        training.cached("event_types", partial(common_types, training)),
        further_features,
    )
    return generator, tuple(state for member in fitted.values() for state in member.per_user)


def choose_method(ndcg: Mapping[str, Array], default: str) -> str:
    """Returns the `default` method, unless another has a clear lead in these users' nDCG."""
    best = max(ndcg, key=lambda name: ndcg[name].mean())
    lead = ndcg[best] - ndcg[default]
    return best if lead.sum() > CLEAR_LEAD * np.sqrt(lead @ lead) else default


def _sentence(method: str, default: str, users_with_hits: int, has_times: bool) -> str:
    if method == RANKER:
        sentence = "auto orders its models' candidates with a learned ranker."
        no_times = " The log has no times, so it knows nothing of trends or of what came last."
        return sentence + ("" if has_times else no_times)
    action = "blends its models equally" if method == BLEND else f"uses {method} alone"
    if default == RANKER:
        return f"auto {action}: on held-out events, that did clearly better than its ranker."
    too_few = (
        f"auto {action}: a ranker needs {MIN_USERS} users who went on to choose one of their "
        f"candidates, and there are {users_with_hits}."
    )
    return too_few if method == BLEND else f"{too_few} That model did clearly better than a blend."


@dataclass(frozen=True)
class AutoScorer:
    """Scores the models' candidates by the chosen method.

    All other items follow below them, in the order of `als`. FA*IR's reserves and a `depth` beyond
    the candidates are drawn from those.
    """

    generator: CandidateGenerator
    # The ranker, or the name of a model that decides alone. With neither, the votes do.
    ranker: Ranker | None = None
    sole_model: str | None = None
    # With `money`, the factor by which each item's chance counts.
    price_factors: Array | None = None

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        scores = self.generator.als.score(users, exclude)
        exclude(scores)
        # The scores of `als` would not do here: it has none for a user without a history.
        exclude(forbidden := np.zeros_like(scores))
        candidates, scale, shift = self.score_candidates(
            users, Exclusions.from_scores(forbidden), top_k(scores, PER_MODEL)
        )
        scores = scores * scale[:, None] + shift[:, None]
        rows = Ragged(candidates.indptr, candidates.indices).owners()
        scores[rows, candidates.indices] = candidates.data
        return scores

    def search(self, request: SearchRequest) -> Search | None:
        groups_overlap = (request.groups.sum(axis=0) > 1).any()
        return None if groups_overlap else AutoSearch(self, request)

    def explain(self, users: Block, items: Ragged, blocked: Array) -> Reasons:
        members = self.generator.scorers
        # `content` knows values and not items, so the other models give the reasons for it.
        if self.sole_model and self.sole_model != CONTENT:
            return explain(members[self.sole_model], users, items, blocked)
        # A variant such as `ease/last` shares the table of its model.
        parts = [(1.0, member) for name, member in members.items() if name == group_of(name)]
        return explain_by_strongest(parts, users, items, blocked)

    def score_candidates(
        self, users: Block, exclusions: Exclusions, als_best: Ragged
    ) -> tuple[sparse.csr_array, Array, Array]:
        """Returns the candidates' scores, and each user's scale and shift for the scores of `als`.

        Those two squeeze the scores of `als` into 0.3 ± 0.2 times the lowest candidate's score, so
        that they stay positive and below every candidate.
        """
        candidates = self.generator(users.without_truth(), exclusions, als_best)
        by_method = self._by_method(candidates, users.ragged("history").lengths > 0)
        scores = candidates.items.with_values(by_method.astype(np.float32))
        lowest = scores.padded(np.inf).min(axis=1, initial=1)
        parts = scores.values, candidates.items.values, scores.offsets.astype(np.int32)
        matrix = sparse.csr_array(parts, (len(users), len(self.generator.unit_factors)))
        return matrix, 0.2 * lowest / np.maximum(candidates.als_bounds, 1e-15), 0.3 * lowest

    def _by_method(self, candidates: CandidateSet, has_history: Array) -> Array:
        items = candidates.items
        if self.sole_model:
            relative = candidates.relative_scores[self.sole_model]
            scores = np.maximum(relative, 0) + TIE_BREAK * candidates.votes
        elif self.ranker is None:
            scores = candidates.votes
        else:
            scores = special.expit(self.ranker.log_odds(candidates.matrix(self.ranker.names)))
        if PEERS in candidates.scores:
            # Only `peers` knows a user who has no history, and its scores are chances too.
            scores = np.where(has_history[items.owners()], scores, candidates.scores[PEERS])
        if self.price_factors is not None:
            scores = scores * self.price_factors[items.values]
        return scale_by_user(items.with_values(scores)) if self.ranker else scores


class AutoSearch:
    """Finds the top items from the candidates and the top of `als`, without scoring all items."""

    def __init__(self, scorer: AutoScorer, request: SearchRequest) -> None:
        self._scorer, self._request = scorer, request
        als_request = replace(request, depth=max(request.depth, PER_MODEL))
        self._als_search = search_for(scorer.generator.als, als_request)
        item_count = len(request.allowed)
        if scorer.generator.has_dense_scorers:
            self.slice_users = users_per_slice(item_count)
        elif isinstance(self._als_search, ShortlistSearch):
            self.slice_users = AUTO_SLICE_USERS
        else:
            self.slice_users = min(AUTO_SLICE_USERS, users_per_slice(item_count, AUTO_SLICE_SCORES))

    def top_items(self, users: Block, exclusions: Exclusions) -> TopItems:
        als_items, als_scores, _ = self._als_search.top_items(users, exclusions)
        candidates, scale, shift = self._scorer.score_candidates(users, exclusions, als_items)
        ranked = top_k_sparse(candidates, CANDIDATES)
        owners, is_other = als_items.owners(), scores_at(candidates, als_items) == -np.inf
        squeezed = als_items.with_values(als_scores * scale[owners] + shift[owners])
        items = ranked.joined(als_items.where(is_other))
        scores = ranked.with_values(scores_at(candidates, ranked)).joined(squeezed.where(is_other))
        request = self._request
        kept = cut_with_reserves(items, request.depth, request.groups, request.per_group)
        depths = np.minimum(items.lengths, request.depth)
        return TopItems(items.where(kept), scores.values[kept], depths)


def scale_by_user(probabilities: Ragged) -> Array:
    """Divides each user's probabilities by the square root of the mean of their ten best.

    Exposure prices are the same for everyone. On bare probabilities, they would take over the whole
    list of a user whose probabilities are all small, and leave alone that of a regular customer.
    """
    scale = np.sqrt(mean_of_best(probabilities))
    return np.asarray(probabilities.values / scale[probabilities.owners()])
