"""A merchandiser's rules: boosts before the chain, and caps and pins after it."""
