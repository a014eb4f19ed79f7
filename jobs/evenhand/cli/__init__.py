"""The `evenhand` command. Start at `app.py`, which lists the commands.

A command's docstring and the help of its options are its reference for users, in Markdown. The
commands import Spark, MLflow and PyArrow inside their functions, so that `--help` and a mistake in
a pipeline file are answered at once.
"""
