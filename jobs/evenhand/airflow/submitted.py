"""The script that `spark-submit` runs: `submitted.py PLAN TASK OUTCOME`."""

import gc
import sys

from evenhand.spark.daemon import import_pyspark

if __name__ == "__main__":
    # `warmed_up` turns it on again, when the imports are over.
    gc.disable()
    import_pyspark()
    from evenhand.airflow.job import main

    exit_status = main(*sys.argv[1:])
    # Else Python would search all objects for garbage, several times, as it exits.
    gc.freeze()
    sys.exit(exit_status)
