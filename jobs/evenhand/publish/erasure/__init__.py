"""`evenhand forget`: takes erased users out of all that a pipeline wrote.

Start with `forget.py`, which visits each place in turn. `files.py` cleans a folder of a run's
files, and `texts.py` cleans logs and messages. The record of erased ids is `ingest/erased.py`.
"""
