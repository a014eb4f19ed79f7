"""Spares the Python processes that Spark starts a second or two each.

PySpark's worker daemon, without the fixed costs that dominate short tasks.
"""

import gc
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from zipimport import zipimporter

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


def main() -> None:
    gc.disable()
    import_pyspark()
    # An internal name, but the one that a `spark.python.daemon.module` has to hand over to.
    from pyspark import daemon

    # Workers are forks of this process, so they share one import of the heavy libraries.
    for library in (
        "pandas",
        "pyarrow.compute",
        "pyarrow.parquet",
        "scipy.sparse",
        "numba",
        "evenhand.spark.blocks",
    ):
        import_module(library)
    # Before each task PySpark has every archive on the path, Spark's own jar too, indexed anew.
    zipimporter.invalidate_caches = lambda self: None  # type: ignore[method-assign]
    # After each task it collects garbage, which would walk all that was imported above.
    gc.freeze()
    gc.enable()
    daemon.manager()


if __name__ == "__main__":
    main()
