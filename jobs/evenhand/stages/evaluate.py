"""Measures the test fold's lists: popular, trending, base, and after each step of the chain."""

from pyspark.sql import SparkSession

from evenhand.metrics.evaluation import FINAL, POPULAR, SKYLINE, TRENDING, Evaluation
from evenhand.recipes.measuring import measure, step_by_step
from evenhand.results import Note
from evenhand.runs.opening import open_fold
from evenhand.runs.results import Chained
from evenhand.runs.run import Run

EVALUATION_FILE = "evaluation.json"


def evaluate(spark: SparkSession, run: Run) -> Note:
    if not run.test.exists():
        return Note()
    recipes = step_by_step(run.pipeline.but(rerank=run.summary().get(Chained).chain))
    fold, impersonal = open_fold(spark, run, run.test), (POPULAR, TRENDING)
    evaluation = measure(recipes, fold, impersonal=impersonal).evaluation
    (run.artifacts / EVALUATION_FILE).write_bytes(evaluation.model_dump_json().encode())
    if not evaluation.users:
        warning = "The split leaves no user with a new item to find, so there are no metrics."
        return Note(counts=evaluation.counts, warnings=[warning])
    metrics = {label: evaluation.logged(label) for label in (*impersonal, *recipes)}
    metrics[FINAL] = metrics[list(recipes)[-1]]
    if SKYLINE in evaluation.metrics:
        metrics[SKYLINE] = evaluation.logged(SKYLINE)
    return Note(counts=evaluation.counts, metrics=metrics)


def read_evaluation(run: Run) -> Evaluation | None:
    file = run.artifacts / EVALUATION_FILE
    return Evaluation.model_validate_json(file.read_bytes()) if file.exists() else None
