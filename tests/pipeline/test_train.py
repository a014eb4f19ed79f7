"""The `train` stage."""

import gc
import weakref
from dataclasses import replace

from evenhand.models.popular import Popular
from evenhand.pipeline.stages.train import train
from tests.pipeline.test_event_roles import prepared, shop


def test_a_folds_model_is_freed_before_the_next_folds_is_fitted(spark, tmp_path, monkeypatch):
    run, _ = prepared(spark, tmp_path, shop(), model={"type": "popular"}, rerank=[])
    models, in_memory = [], []

    def fit(model, training, real_fit=Popular.fit):
        gc.collect()
        in_memory.append(sum(reference() is not None for reference in models))
        fitted = real_fit(model, training)
        models.append(weakref.ref(fitted))
        return fitted

    monkeypatch.setattr(Popular, "fit", fit)
    train(spark, run)
    assert in_memory == [0, 0]


def test_a_models_warning_is_reported_once_under_its_first_shelf(spark, tmp_path, monkeypatch):
    shelves = {name: {"model": {"type": "popular"}} for name in ("first", "second")}
    settings = {"model": {"type": "random"}, "rerank": [], "split": {"method": "none"}}
    run, _ = prepared(spark, tmp_path, shop(), shelves=shelves, **settings)

    def fit(model, training, real_fit=Popular.fit):
        return replace(real_fit(model, training), warnings=("Too few sales.",))

    monkeypatch.setattr(Popular, "fit", fit)
    assert train(spark, run).warnings == ["Shelf first: Too few sales."]
