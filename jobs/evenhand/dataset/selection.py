from evenhand.dataset.splits import Cut, Selection  # noqa: F401
