from evenhand.dataset.folds import TrainingWindows  # noqa: F401
