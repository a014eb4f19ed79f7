"""PySpark's worker daemon, without the fixed costs that dominate short tasks."""

import gc
from importlib import import_module
from zipimport import zipimporter

from evenhand.spark.unzipped import import_pyspark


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
