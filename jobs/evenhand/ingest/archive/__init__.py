"""The archive: a copy of every log file that a pipeline has read, and the events made from it.

It lies in the folder `ingest` of the pipeline's home. Because it keeps the copies, a log may be
overwritten, rotated or deleted without losing events, and changed settings also reach the files
that are gone. Start with `update.py`, which shows one ingest from top to bottom, and `ledger.py`.

A *copy* is a log file's bytes, an *excerpt* a copy from which rows were removed, and an *entry* the
ledger's record of a copy. A *part* is the Parquet events made from a copy, or from a range of a
large one. A *dropped* copy's events are not used. It is kept (`set_aside`) until it expires, so
that it can be restored.
"""
