"""From events to folds: ids, timelines, splits and histories.

How popular each item is: PopCount, PageRank, and the head and tail.
"""
