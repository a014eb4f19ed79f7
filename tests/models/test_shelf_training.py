"""What becomes of a model's factors and of its state for each user, on a shelf for items."""

import numpy as np
import pytest

from evenhand.errors import InputError
from evenhand.models.als import Als
from evenhand.models.base import Fitted, Model
from evenhand.models.shelf_training import ShelfTraining, SimilarScorer
from tests.support.datasets import count_fits, training_of


def test_als_stands_in_for_bpr_and_a_model_with_users_states_is_refused(spark, monkeypatch):
    users = training_of(spark, [[0, 1], [1], [2, 3], [3]], region=["a", "a", "b", "b"])
    shelf = ShelfTraining(users.histories, users.catalogue, 4, user_training=users, baskets=None)
    fits = count_fits(monkeypatch, Als)
    for name in ("bpr", "random"):
        assert shelf.fit(Model.parse({"type": name})).per_user == ()
    assert fits == {"als": 1}
    with pytest.raises(InputError, match="user_knn keeps a state"):
        shelf.fit(Model.parse({"type": "user_knn"}))


class StoresFactors(Model):
    def fit(self, training):
        shuffle = training.fit(Model.parse({"type": "random"}))
        return Fitted(shuffle.scorer, shuffle.per_user, item_factors=np.eye(2))


class FindsSimilarItems(StoresFactors):
    finds_similar_items = True


def test_stored_factors_replace_a_custom_scorer_only_if_the_model_says_so(spark):
    users = training_of(spark, [[0, 1], [1]])
    shelf = ShelfTraining(users.histories, users.catalogue, 2, user_training=users, baskets=None)
    assert not isinstance(shelf.fit(StoresFactors()).scorer, SimilarScorer)
    assert isinstance(shelf.fit(FindsSimilarItems()).scorer, SimilarScorer)
