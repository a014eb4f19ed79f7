"""Measures the test fold's lists: popular, base, and after each step of the chain."""

from pyspark.sql import SparkSession

from evenhand import tables
from evenhand.metrics.evaluate import evaluate as evaluate_lists
from evenhand.metrics.evaluation import FINAL, SKYLINE, Evaluation
from evenhand.rerank.groups import protected_items
from evenhand.results import Note
from evenhand.spark.files import read_frame
from evenhand.stages.run import Run

EVALUATION_FILE = "evaluation.json"


def evaluate(spark: SparkSession, run: Run) -> Note:
    if not run.test.exists():
        return Note()
    labels, catalogue = run.summary().details["labels"], run.test.read_catalogue()
    columns = ["history", "truth", *map(tables.list_column, labels)]
    schema = ", ".join(f"{column} array<int>" for column in columns)
    yardstick = [] if catalogue.coordinates is None else [SKYLINE]
    evaluation = evaluate_lists(
        read_frame(spark, run.test.lists, schema=schema),
        [*labels, *yardstick],
        catalogue,
        run.pipeline.k,
        protected=protected_items({FINAL: run.pipeline.rerank}, [*labels, *yardstick], catalogue),
    )
    (run.artifacts / EVALUATION_FILE).write_bytes(evaluation.model_dump_json().encode())
    if not evaluation.users:
        warning = "The split leaves no user with a new item to find, so there are no metrics."
        return Note(counts=evaluation.counts, warnings=[warning])
    sources = {label: label for label in labels} | {FINAL: labels[-1]} | {x: x for x in yardstick}
    metrics = {name: evaluation.logged(label) for name, label in sources.items()}
    return Note(counts=evaluation.counts, metrics=metrics)


def read_evaluation(run: Run) -> Evaluation | None:
    file = run.artifacts / EVALUATION_FILE
    return Evaluation.model_validate_json(file.read_bytes()) if file.exists() else None
