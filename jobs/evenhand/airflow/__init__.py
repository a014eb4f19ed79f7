"""Runs pipelines in Airflow.

Start with `dags.py`, which makes each pipeline file's DAGs out of the tasks in `operators.py`. A
task that needs Spark goes through `submit.py` to `job.py`, which runs its share of the night.
`local.py` is `evenhand up`.

Airflow parses DAG files every half minute, so what `dags.py` and `plugin.py` import at their top
must not import Spark, MLflow or PyArrow.
"""
