"""A merchandiser's rules: boosts before the chain, and caps, pins and new items after it."""
