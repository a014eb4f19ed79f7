"""Evenhand in a notebook or a job of your own, with no pipeline file, home or MLflow.

`fit` and `compare`, in `fitting.py`, run recipes on a table of events. `audit` and `rerank`, in
`external_lists.py`, measure and re-rank the lists of any other model. They call the same functions
as the stages of a night, and keep their tables in Spark's memory in place of a work folder.
"""

from evenhand.api.external_lists import AuditResult, RerankedLists, audit, rerank
from evenhand.api.fitting import CompareResult, FitResult, compare, fit
from evenhand.recommend.recipe import Recipe

__all__ = [
    "AuditResult",
    "CompareResult",
    "FitResult",
    "Recipe",
    "RerankedLists",
    "audit",
    "compare",
    "fit",
    "rerank",
]
