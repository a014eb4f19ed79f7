from evenhand.metrics.evaluation import Interval, PairedSums  # noqa: F401
