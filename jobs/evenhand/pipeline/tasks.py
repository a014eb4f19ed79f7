"""The order of the stages, and how Airflow's tasks share them. DAG files import this."""

# `train` also scores, so that a model never has to outlive its process.
TASKS = {
    "ingest": ("ingest",),
    "validate": ("validate", "prepare"),
    "train": ("train",),
    "popularity": ("popularity",),
    "rerank": ("rerank", "evaluate"),
    "publish": ("gate", "report", "publish"),
}
STAGES = tuple(stage for stages in TASKS.values() for stage in stages)
