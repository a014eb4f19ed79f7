import gc
import time

from evenhand.workflows.warming import warmed_up


def test_a_task_starts_the_python_workers_unasked(spark):
    tracker = spark.sparkContext.statusTracker()
    earlier, deadline = set(tracker.getJobIdsForGroup()), time.monotonic() + 120

    def states():
        return [tracker.getJobInfo(x).status for x in set(tracker.getJobIdsForGroup()) - earlier]

    assert warmed_up(lambda: spark, ["train"]) is spark
    gc.unfreeze()
    while not {"SUCCEEDED", "FAILED"} & set(states()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert states() == ["SUCCEEDED"]
