"""Spares the Python processes that Spark starts a second or two each."""

import sys
from importlib import import_module
from pathlib import Path

ZIP = "pyspark/python/lib/pyspark.zip"


def import_pyspark() -> None:
    """Imports the installed PySpark that holds the zip file on the path, if there is one.

    Spark puts that file first. It has the same code, but no bytecode, so each process would compile
    it anew.
    """
    usual = sys.path.copy()
    sys.path[:] = [entry.removesuffix(ZIP) for entry in usual if _is_in_pyspark(entry)] + usual
    try:
        import_module("pyspark")
    finally:
        sys.path[:] = usual


def _is_in_pyspark(entry: str) -> bool:
    return entry.endswith(f"/{ZIP}") and (Path(entry).parents[2] / "__init__.py").exists()
