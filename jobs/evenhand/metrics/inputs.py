from evenhand.metrics.per_user import ItemFacts, Lists  # noqa: F401
