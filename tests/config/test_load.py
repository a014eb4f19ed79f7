import subprocess
import sys

import pytest

from evenhand.config.load import load_pipeline
from evenhand.errors import InputError

MINIMAL = "name: shop\nsource: {path: logs/*.csv}\n"


def load(tmp_path, text, *overrides):
    (tmp_path / "shop.yaml").write_text(text)
    return load_pipeline(tmp_path / "shop.yaml", overrides)


def test_paths_are_relative_to_the_file_and_uris_stay(tmp_path):
    pipeline = load(tmp_path, MINIMAL + "items: {path: 's3://bucket/items.csv'}")
    assert pipeline.source.path == f"{tmp_path}/logs/*.csv"
    assert pipeline.items.path == "s3://bucket/items.csv"


def test_ids_stay_as_written(tmp_path):
    pipeline = load(tmp_path, MINIMAL + "rules: {block: [007, 7, NO, 12:30, 2024-01-01]}")
    assert pipeline.rules.block == ("007", "7", "NO", "12:30", "2024-01-01")


def test_overrides_reach_defaults_and_list_entries(tmp_path):
    pipeline = load(tmp_path, MINIMAL, "model.factors=8", "rerank.0.lambda=2.5", "k=5")
    assert (pipeline.model.factors, pipeline.rerank[0].lambda_, pipeline.k) == (8, 2.5, 5)


def test_the_default_chain_is_gentler_on_predicted_ratings(tmp_path):
    als, svd = (load(tmp_path, MINIMAL, f"model.type={name}").rerank for name in ("als", "svd"))
    assert svd[0].lambda_ >= 20 * als[0].lambda_
    assert load(tmp_path, MINIMAL, "model.type=svd", "rerank.1.p=0.5").rerank[0] == svd[0]


@pytest.mark.parametrize("condition", ["`Unit Price` > 0", "'a' != b", "note != 'a #1: b'"])
def test_an_override_of_text_is_taken_as_typed(tmp_path, condition):
    assert load(tmp_path, MINIMAL, f"source.filter={condition}").source.filter == condition


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: {type: als}", "modle is not a setting (did you mean model?)"),
        ("model: {type: als, factor: 3}", "model.factor is not a setting (did you mean factors?)"),
        ("model: {type: knn}", "model.type is 'knn', but must be one of"),
        ("model: {factors: 3}", "model.type is missing"),
        ("model: als", "model must be a section"),
        ("model: {type: als, factors: 5000}", "model.factors: it should be less than or equal"),
        ("model: {type: geobpr}", "model geobpr needs coordinates"),
        ("k: 0", "k: it should be greater"),
        ("k: 1001", "k: it should be less than or equal to 1000"),
        ("depth: 5001", "depth: it should be less than or equal to 5000"),
        ("k: 5\nk: 6", "line 4 is not valid YAML: k is set twice"),
        ("rerank: {type: eqnet}", "rerank must be a list"),
        ("rerank: [{type: eqnet, lambda: 0}]", "rerank.0.lambda: it should be greater"),
        ("rerank: [{type: fair, p: .nan}]", "rerank.0.p"),
        ("split: {at: 2011-13-01}", "split.at"),
        ("split: {method: random, at: 2011-11-01}", "`at` goes with method: time"),
        ("timezone: Mars/Olympus", "'Mars/Olympus' is not a time zone"),
        ("spark: {conf: {fs.s3a.secret.key: x}}", "fs.s3a.secret.key is a secret"),
        ("rules: {block: [1.10]}", "rules.block.0: put this id in quotes"),
        ("rules: [", "is not valid YAML"),
        ("rules:", "rules is empty"),
        ("filter: a > 0", "filter is not a setting (it goes under source)"),
        ("model: {type: popular, factors: 3}", "model.factors is not a setting of that type"),
        ("items:\n  path: *.csv", "put the value in quotes"),
        ("items:\n\tpath: a.csv", "line 4 is not valid YAML: indent with spaces"),
        ("items: {path: 2024}", "items.path must be text"),
        ("items: {path: ''}", "items.path"),
        ("k: !!float ten", "is not valid YAML"),
        ("split: {at: '20111101'}", "split.at: write a date"),
        ("prepare: {window_days: 99999999}", "prepare.window_days"),
        ("timezone: localtime", "'localtime' is not a time zone"),
        ("spark: {master: locl}", "spark.master: 'locl' is not a master"),
    ],
)
def test_a_mistake_is_one_sentence_that_names_the_file_and_key(tmp_path, text, message):
    with pytest.raises(InputError) as raised:
        load(tmp_path, MINIMAL + text)
    assert message in str(raised.value)
    assert "shop.yaml" in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "override",
    [
        "k",
        "rerank.9.p=1",
        "name.x=1",
        "name=../up",
        "source.pth=x",
        "source.type_weights={View: 1, view: 2}",
    ],
)
def test_a_bad_override_is_named(tmp_path, override):
    with pytest.raises(InputError, match=override.partition("=")[0]):
        load(tmp_path, MINIMAL, override)


@pytest.mark.parametrize(
    ("arguments", "status", "also_unused"),
    [
        ("--help", 0, {"numpy"}),
        ("run shop.yaml --set model.factors=0", 2, {"numpy"}),
        # The file is valid, but there is no log at its path.
        ("run shop.yaml", 2, set()),
    ],
)
def test_help_and_config_errors_import_nothing_heavy(tmp_path, arguments, status, also_unused):
    (tmp_path / "shop.yaml").write_text(MINIMAL)
    command = [sys.executable, "-X", "importtime", "-m", "evenhand", *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "typer" in imported
    assert not imported & {"pyspark", "mlflow", "great_expectations", "airflow", *also_unused}
    assert "Traceback" not in done.stderr


TIMELESS = "name: shop\nsource: {path: log.csv, time_format: none}\n"


@pytest.mark.parametrize("split", ["", "split: {fraction: 0.1}"])
def test_a_log_without_times_gets_a_split_that_needs_none(tmp_path, split):
    assert load(tmp_path, TIMELESS + split).split.method == "last_per_user"
    assert load(tmp_path, MINIMAL + split).split.method == "time"


@pytest.mark.parametrize(
    "override",
    [
        "split.method=time",
        "split.at=2024-01-01",
        "prepare.window_days=30",
        "popularity.popcount.recency=linear",
    ],
)
def test_settings_that_need_times_are_refused_without_them(tmp_path, override):
    with pytest.raises(InputError, match=f"{override.partition('=')[0]}.* needs times"):
        load(tmp_path, TIMELESS, override)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("{item: id, time: id}", "item and time are both id"),
        ("{time: [year, month, day], value: day}", "time and value are both day"),
        ("{time: []}", "source.columns.time: write a column's name"),
    ],
)
def test_one_column_has_one_role(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, MINIMAL, f"source.columns={columns}")


@pytest.mark.parametrize("text", ["source: &a {path: x, columns: *a}", "rerank: &a [[*a]]"])
def test_a_yaml_alias_inside_its_own_value_is_named(tmp_path, text):
    (tmp_path / "shop.yaml").write_text(f"name: shop\n{text}\n")
    with pytest.raises(InputError, match=r"line 2 .*\*a is used inside the value that it names"):
        load_pipeline(tmp_path / "shop.yaml")
