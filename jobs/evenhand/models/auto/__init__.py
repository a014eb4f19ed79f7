"""`auto`: several models propose candidates, and a learned ranker orders them."""
