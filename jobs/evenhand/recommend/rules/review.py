from evenhand.recommend.rules.rulebook import require_columns, rule_warnings  # noqa: F401
