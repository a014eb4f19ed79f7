"""From events to folds: what models learn from, and what their lists are measured against.

1. `numbered_log.py` numbers the ids, and groups the events into one timeline for each user.
2. `splits.py` says which events of a timeline each fold trains on, and which it holds out.
3. `folds.py` builds each fold: it counts the events (`stats.py`, `trends.py`) into a `Catalogue`,
   and turns the timelines into `histories.py`. Start reading here.
4. `training.py` is what a model is given.
"""
