"""The names of the stages, and which of them each Airflow task runs.

DAG files import this, so it imports nothing.
"""

# The `train` stage also scores, so that a fitted model never has to outlive its process.
TASKS = {
    "ingest": ("ingest",),
    "validate": ("validate", "prepare"),
    "train": ("train",),
    "popularity": ("popularity",),
    "rerank": ("rerank", "evaluate"),
    "publish": ("gate", "report", "publish"),
}
STAGES = tuple(stage for stages in TASKS.values() for stage in stages)
# A comparison runs the first four as a night does, and has three steps of its own.
COMPARISON_STEPS = ("ingest", "validate", "prepare", "popularity", "choose", "test", "record")
