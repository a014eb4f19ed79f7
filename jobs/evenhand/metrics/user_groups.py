from evenhand.metrics.evaluator import popularity_percentiles, taste_strata  # noqa: F401
