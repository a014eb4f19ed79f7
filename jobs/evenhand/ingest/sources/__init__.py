"""Where a log's events come from: files, a table, or a DataFrame that the API is given.

Each kind is one subclass of `Source`; start with `base.py`. To read rows from somewhere new, add a
`RowSource`, which `row_sources.py` shows.
"""
