"""Reads CSV, JSON, Parquet, MovieLens and Netflix files as blocks of named columns.

Start at `tabular_file.py`, which opens a file with the reader for its format. `values.py` and
`times.py` turn cells into ids, numbers and times.

These readers do more than a library's, because no row may be lost or changed silently. A malformed
row comes out with its reason and its text, and an id keeps every one of its characters.
"""
