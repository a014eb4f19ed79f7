"""The script that `spark-submit` runs: `job_script.py PLAN TASK RESULT`.

It is apart from `job.py`, because it prepares the interpreter before anything else is imported.
"""

import gc
import sys

from evenhand.spark.daemon import import_pyspark

if __name__ == "__main__":
    # Starting Spark turns the garbage collector on again, once the imports are over.
    gc.disable()
    import_pyspark()
    from evenhand.airflow.job import main

    exit_status = main(*sys.argv[1:])
    # Else Python would search all objects for garbage, several times, as it exits.
    gc.freeze()
    sys.exit(exit_status)
