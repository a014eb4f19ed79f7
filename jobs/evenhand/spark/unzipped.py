"""Spares the Python processes that Spark starts a second or two each."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

ZIP = "/pyspark/python/lib/pyspark.zip"


def import_pyspark() -> None:
    """Imports the installed PySpark that holds the zip file on the path, if there is one.

    Spark puts that file first. It has the same code, but no bytecode, so each process would compile
    it anew.
    """
    for entry in (entry for entry in sys.path if entry.endswith(ZIP)):
        package = Path(entry).parents[2] / "__init__.py"
        if package.exists() and "pyspark" not in sys.modules:
            spec = spec_from_file_location("pyspark", package)
            assert spec
            assert spec.loader
            sys.modules["pyspark"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["pyspark"])
