"""Guarantees of exposure: floors and ceilings that hold over all of a shelf's finished lists.

They are the last step, after the chain, the rules and the fallback. It replaces as few and as cheap
entries as it can. Its settings are in `../guarantee_settings.py`, and `enforce.py` shows it whole:

1. `bounds.py` turns the guarantees into a floor and a ceiling for each group of items.
2. `options.py` gives each user the items that could join their list. `proposals.py` has found the
   best of those already, while the model was at hand.
3. `shards.py` divides the users, and the bounds among them, so that one task can solve each part.
4. `auction.py` solves a part, with the single replacements of `replacements.py`. A large part
   starts from the estimate of `first_prices.py`.
5. `certificate.py` proves how near that is to the optimum, and `summary.py` reports it.
"""
