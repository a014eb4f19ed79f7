"""The model `auto`: several models propose candidates, and a learned ranker orders them.

Start with `model.py`, which has its settings, its training and its scorer. `candidates.py` merges
the models' best items, `features.py` describes them, and `ranker.py` learns to order them, with the
neural network of `network.py`. `content.py` and `peers.py` read the items' columns and the users'
attributes.
"""
