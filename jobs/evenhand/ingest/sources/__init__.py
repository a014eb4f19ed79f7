"""Where a log's events come from: files, a table, or a DataFrame that the API is given.

Each kind is one subclass of `Source`. Start with `base.py`.
"""
