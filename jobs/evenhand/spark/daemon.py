"""The process that Spark forks its Python workers from: PySpark's own, but quicker to start."""

import gc
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from zipimport import zipimporter

PYSPARK_ZIP = "/pyspark/python/lib/pyspark.zip"
# Workers are forks of the daemon, so they share one import of these.
SHARED_IMPORTS = (
    "pandas",
    "pyarrow.compute",
    "pyarrow.parquet",
    "scipy.sparse",
    "numba",
    "evenhand.spark.blocks",
)


def main() -> None:
    gc.disable()
    import_pyspark()
    # An internal name, but the one that a `spark.python.daemon.module` has to hand over to.
    from pyspark import daemon

    for library in SHARED_IMPORTS:
        import_module(library)
    # Before each task, PySpark would index every archive on the path again, Spark's own jar too.
    zipimporter.invalidate_caches = lambda self: None  # type: ignore[method-assign]
    # After each task it collects garbage, which would walk all that was imported above.
    gc.freeze()
    gc.enable()
    daemon.manager()


def import_pyspark() -> None:
    """Imports PySpark from its installed folder, in a process that Spark has started.

    Spark puts `pyspark.zip` first on the path. That has the same code but no bytecode, so each
    process would spend over half a second compiling it.
    """
    for entry in (entry for entry in sys.path if entry.endswith(PYSPARK_ZIP)):
        package = Path(entry).parents[2] / "__init__.py"
        if package.exists() and "pyspark" not in sys.modules:
            spec = spec_from_file_location("pyspark", package)
            assert spec
            assert spec.loader
            sys.modules["pyspark"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["pyspark"])


if __name__ == "__main__":
    main()
