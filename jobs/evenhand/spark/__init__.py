"""Starting Spark, and running NumPy kernels on it.

To write a kernel, read `blocks.py` (the adapter), `ragged.py` (array columns) and `tables.py` (the
schemas). To see how Spark is started and configured, begin with `session.py`.
"""
