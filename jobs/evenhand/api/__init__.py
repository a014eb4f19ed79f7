"""Evenhand in a notebook or a job of your own, with no pipeline file, home or MLflow.

`fit` and `compare`, in `fitting.py`, run recipes on a table of events. `audit` and `rerank`, in
`own_lists.py`, measure and re-rank the lists of any other model. They call the same functions as
the stages of a night, and keep their tables in Spark's memory in place of a work folder.
"""

from evenhand.api.fitting import Compared, Fit, compare, fit
from evenhand.api.own_lists import Audit, Reranked, audit, rerank
from evenhand.recommend.recipe import Recipe

__all__ = ["Audit", "Compared", "Fit", "Recipe", "Reranked", "audit", "compare", "fit", "rerank"]
