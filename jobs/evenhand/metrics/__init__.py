"""Accuracy and bias of anyone's lists.

Start with `evaluator.py`, which computes every metric in one pass over the test users. The formulas
are in `per_user.py` for what is averaged over users, and in `exposure.py` for what takes all lists
together. `user_groups.py` divides the users into groups. `evaluation.py` and `list_stats.py` hold
the results.

A *label* names one set of lists, such as "base" or "popular".
"""
