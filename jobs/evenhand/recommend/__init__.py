"""From a recipe and a fold to candidates, lists and their metrics. Every way in goes through here.

Start with `recipe.py`, and then follow a list:

1. `candidates.py` fits the recipe's model, and keeps each user's best items that the rules allow.
2. `lists.py` runs the chain of `rerankers/` on them, and then the merchandising `rules/`.
3. `measuring.py` measures such lists on held-out events, and spends an accuracy budget, by the
   arithmetic in `budget.py`.

A shelf (`shelves.py`) is a recipe on its own view of a fold (`shelf_folds.py`).
"""
