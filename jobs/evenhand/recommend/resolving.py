from evenhand.recommend.measuring import Resolved, resolve  # noqa: F401
