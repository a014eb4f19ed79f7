from evenhand.recommend.rules.rulebook import list_for_visitors  # noqa: F401
