import gc

from evenhand.workflows.warming import warmed_up
from tests.support.airflow import eventually


def test_a_task_starts_the_python_workers_unasked(spark):
    tracker = spark.sparkContext.statusTracker()
    earlier = set(tracker.getJobIdsForGroup())

    def states():
        return [tracker.getJobInfo(x).status for x in set(tracker.getJobIdsForGroup()) - earlier]

    assert warmed_up(lambda: spark, ["train"]) is spark
    gc.unfreeze()
    eventually(lambda: {"SUCCEEDED", "FAILED"} & set(states()), seconds=120)
    assert states() == ["SUCCEEDED"]
