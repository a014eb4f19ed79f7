"""Works out what a pipeline file leaves unsaid about the log and the items, or asks the user.

`init`, a run and the API all use this code. Start at `log.py` for the log, and at `items.py` for
the items file. A column's name suggests its role, and its cells must confirm that. Whatever stays
ambiguous becomes a `Question`, which gives the line to add.
"""
