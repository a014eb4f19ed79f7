"""Starting Spark, and running NumPy kernels on it.

To write a kernel, read `blocks.py` (the adapter), `ragged.py` (array columns) and `tables.py` (the
schemas). To see how Spark is started and configured, begin with `session.py`.

Kernels that follow each other share one Python task, but only if each gets the very DataFrame that
the last one returned. A `.select()` or `.where()` in between gives the same rows far more slowly,
with no warning. To drop columns, use `parquet.select_keeping_fusion`.
"""
