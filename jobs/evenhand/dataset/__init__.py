"""How popular each item is: PopCount, PageRank, and the head and tail."""
