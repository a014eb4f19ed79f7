from evenhand.dataset.training import Exclusions  # noqa: F401
