import gc
import os
import subprocess
import sys
from pathlib import Path

import pyspark
import pytest

from evenhand.errors import EvenhandError, InputError
from evenhand.ingest.recognition.questions import Question
from evenhand.spark.session import start_while_importing
from evenhand.spark.tasks import unwrap_task_errors
from tests.support.airflow import eventually


def test_a_process_that_spark_starts_imports_pyspark_from_its_folder_and_not_from_the_zip():
    folder = Path(pyspark.__file__).parent
    code = (
        "from evenhand.spark.daemon import import_pyspark; import_pyspark();"
        "import pyspark.sql; print(pyspark.sql.__file__)"
    )
    environment = os.environ | {"PYTHONPATH": str(folder / "python" / "lib" / "pyspark.zip")}
    found = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert Path(found.strip()) == folder / "sql" / "__init__.py"


def test_a_task_starts_the_python_workers_unasked(spark):
    tracker = spark.sparkContext.statusTracker()
    earlier = set(tracker.getJobIdsForGroup())

    def states():
        return [tracker.getJobInfo(x).status for x in set(tracker.getJobIdsForGroup()) - earlier]

    assert start_while_importing(lambda: spark, lambda: None, start_workers=True) is spark
    gc.unfreeze()
    eventually(lambda: {"SUCCEEDED", "FAILED"} & set(states()), seconds=120)
    assert states() == ["SUCCEEDED"]


@pytest.mark.parametrize("error_class", [InputError, Question, EvenhandError, ValueError])
def test_only_a_tasks_input_errors_are_raised_as_such_on_the_driver(error_class):
    name = f"{error_class.__module__}.{error_class.__name__}"
    from_spark = RuntimeError(f"Job aborted\nTraceback:\n  File x.py\n{name}: Bad input.\n\tat a.b")
    expected = InputError if issubclass(error_class, InputError) else RuntimeError
    with pytest.raises(expected, match="Bad input"), unwrap_task_errors():
        raise from_spark
