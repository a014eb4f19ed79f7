"""One file a re-ranker, and the chain that applies them in order."""
