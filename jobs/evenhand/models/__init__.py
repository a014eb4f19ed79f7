"""The recommendation models, one file each. Start with `base.py`, which has their interface.

`places/` has the geographic models, `auto/` the model that combines others with a learned ranker,
and `solvers/` the numerical work that several models share. `search.py`, `topk.py`, `reasons.py`
and `shelf_training.py` turn any model's scores into top items, reasons and lists for items.
"""
