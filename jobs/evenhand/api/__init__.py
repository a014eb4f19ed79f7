"""Evenhand in a notebook or a job of your own: recipes, metrics and re-rankers on DataFrames."""

from evenhand.api.fitting import Compared, Fit, compare, fit
from evenhand.api.own_lists import Audit, Reranked, audit, rerank
from evenhand.recommend.recipe import Recipe

__all__ = ["Audit", "Compared", "Fit", "Recipe", "Reranked", "audit", "compare", "fit", "rerank"]
