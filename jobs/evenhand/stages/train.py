"""Fits the model on each fold and writes its candidates."""

from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession

from evenhand.folds.fold import Fold
from evenhand.models.base import Fitted
from evenhand.models.rating_error import rating_error
from evenhand.recipes.candidates import propose
from evenhand.results import Note
from evenhand.runs.fold_files import FoldFiles
from evenhand.runs.opening import open_fold
from evenhand.runs.run import Run
from evenhand.storage import Location


def train(spark: SparkSession, run: Run) -> Note:
    note = Note(seconds={"score": 0.0})

    def keep_from(files: FoldFiles, fold: Fold, fitted: Fitted) -> None:
        if files == run.final:
            _write_factors(fitted, files.factors)
        if files == run.test and (errors := rating_error(fitted, fold.training)):
            note.metrics["base"] = errors

    for files in run.folds():
        files.candidates.delete()
        fold = open_fold(spark, run, files)
        note.seconds["score"] += propose([run.pipeline], fold, partial(keep_from, files, fold))
    return note


def _write_factors(fitted: Fitted, folder: Location) -> None:
    for side, factors in (("users", fitted.user_factors), ("items", fitted.item_factors)):
        if factors is not None:
            rows = pa.FixedSizeListArray.from_arrays(factors.ravel(), factors.shape[1])
            table = pa.table({"number": np.arange(len(factors), dtype=np.int32), "factors": rows})
            (folder / f"{side}.parquet").write_table(table)
