"""Compares models and chains on one split. It chooses on validation data and reports on test."""

from collections.abc import Callable, Sequence
from functools import reduce

from pyspark.sql import DataFrame, Observation, SparkSession
from pyspark.sql import functions as F

from evenhand.config.compare import Compare
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.metrics.evaluate import evaluate
from evenhand.metrics.evaluation import POPULAR, SKYLINE, Evaluation
from evenhand.rerank.chain import chain_warnings
from evenhand.rerank.groups import protected_items
from evenhand.rerank.lists import MISSED, RERANKED_TEST_USERS, TEST_USERS
from evenhand.rerank.study import Point, picks, points_of
from evenhand.spark.files import read_frame, write_frame
from evenhand.stages.comparison import Comparison, keep
from evenhand.stages.folds import FoldFiles
from evenhand.stages.overtaken import heeding_erasures, refuse_if_overtaken
from evenhand.stages.rerank import lister_for
from evenhand.stages.run import Run
from evenhand.stages.runner import run_stage
from evenhand.stages.train import write_candidates
from evenhand.storage import Location
from evenhand.tables import list_column

PHASES = ("ingest", "validate", "prepare", "popularity", "choose", "test", "record")


def for_comparison(pipeline: Pipeline) -> Pipeline:
    """Without the nightly chain, and with every method if the file has no `compare` section."""
    if pipeline.split.method == "none":
        raise InputError("A comparison needs held-out events, but split.method is none.")
    return pipeline.model_copy(update={"compare": pipeline.compare or Compare(), "rerank": ()})


def compare(
    spark: SparkSession, run: Run, on_start: Callable[[str], None] = lambda phase: None
) -> Comparison:
    """Everything from ingest on, for a pipeline from `for_comparison`. Nothing is published."""
    _prepare(spark, run, on_start)
    with heeding_erasures(run):
        found = _study(spark, run, on_start)
        refuse_if_overtaken(run)
        kept = keep(run, found)
    run.work.delete()
    return kept


def _study(spark: SparkSession, run: Run, on_start: Callable[[str], None]) -> Comparison:
    grid = run.pipeline.compare
    assert grid is not None
    models, methods = grid.all_models() or [run.pipeline.model], grid.methods()
    sweeps = [points_of(number, model, methods) for number, model in enumerate(models)]

    on_start("choose")
    for sweep in sweeps:
        _score(spark, run, run.validation, sweep)
    bases, _ = _measure(spark, run, run.validation, [sweep[:1] for sweep in sweeps])
    if not bases.users:
        raise _nothing_held_out()
    model_ndcg = {sweep[0].label: bases.metrics[sweep[0].label]["ndcg"] for sweep in sweeps}
    best = max(sweeps, key=lambda sweep: model_ndcg[sweep[0].label])
    validation, _ = _measure(spark, run, run.validation, [best], RERANKED_TEST_USERS)

    on_start("test")
    for sweep in sweeps:
        _score(spark, run, run.test, sweep)
    test, missed = _measure(spark, run, run.test, sweeps)
    if not test.users:
        raise _nothing_held_out()

    on_start("record")
    catalogue, k = run.test.read_catalogue(), run.pipeline.k
    warnings = [text for point in best for text in chain_warnings(point.steps, catalogue, k)]
    return Comparison(
        points=[point for sweep in sweeps for point in sweep],
        best=best[0],
        picks=picks(best, validation, grid.max_ndcg_loss),
        max_ndcg_loss=grid.max_ndcg_loss,
        validation_ndcg=model_ndcg,
        validation=validation,
        test=test,
        missed=missed,
        warnings=list(dict.fromkeys(run.summary().warnings + warnings)),
    )


def _prepare(spark: SparkSession, run: Run, on_start: Callable[[str], None]) -> None:
    for stage in PHASES[: PHASES.index("choose")]:
        on_start(stage)
        run_stage(spark, run, stage)
        # Nothing is published, so no later stage should work on this fold.
        run.final.folder.delete()
    if not (run.validation.exists() and run.test.exists()):
        raise _nothing_held_out()


def _score(spark: SparkSession, run: Run, fold: FoldFiles, sweep: Sequence[Point]) -> None:
    steps = {step.model_dump_json(): step for point in sweep for step in point.steps}
    target = _candidates(fold, sweep)
    write_candidates(spark, run, fold, sweep[0].model, list(steps.values()), target)


def _measure(
    spark: SparkSession,
    run: Run,
    fold: FoldFiles,
    sweeps: Sequence[Sequence[Point]],
    where: str = TEST_USERS,
) -> tuple[Evaluation, dict[str, int]]:
    """Also gives, for each chain with FA*IR, how many test users' lists miss its table."""
    lister = lister_for(run.pipeline, fold)
    frames: list[DataFrame] = []
    missed: dict[str, int] = {}
    shared = ["history", "truth", list_column(POPULAR)]
    for sweep in sweeps:
        candidates = read_frame(spark, _candidates(fold, sweep))
        chains = {point.label: point.steps for point in sweep}
        lists, totals = lister.labelled(candidates, chains, where), Observation()
        flags = [name for name in lists.columns if name.startswith(MISSED)]
        counts = [F.count_if(name).alias(name.removeprefix(MISSED)) for name in flags]
        lists = lists.observe(totals, *counts) if flags else lists
        lists = lists.drop(*flags, *(shared if frames else []))
        write_frame(lists, fold.lists / sweep[0].label)
        missed |= totals.get if flags else {}
        frames.append(read_frame(spark, fold.lists / sweep[0].label))
    baselines = {point.label: point.base for sweep in sweeps for point in sweep}
    labels = [POPULAR, *baselines, *([] if lister.catalogue.coordinates is None else [SKYLINE])]
    joined = reduce(lambda left, right: left.join(right, "user", "inner"), frames)
    chains = {point.label: point.steps for sweep in sweeps for point in sweep}
    protected = protected_items(chains, labels, lister.catalogue)
    return evaluate(joined, labels, lister.catalogue, lister.k, baselines, protected), missed


def _candidates(fold: FoldFiles, sweep: Sequence[Point]) -> Location:
    return fold.candidates / sweep[0].label


def _nothing_held_out() -> InputError:
    return InputError(
        "The split leaves no user with a new item to find in the test or the validation events, "
        "so there is nothing to compare; check `split`."
    )
