"""The archive: a copy of every log file that a pipeline has read, and the events made from it.

It lies in the folder `ingest` of the pipeline's home. Because it keeps the copies, a log may be
overwritten, rotated or deleted without losing events, and changed settings also reach the files
that are gone. Start with `update.py`, which shows one ingest from top to bottom, and `ledger.py`.
"""
