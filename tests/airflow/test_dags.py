"""The DAGs as Airflow's parser sees them."""

import datetime as dt
import subprocess
import sys

import pytest
from airflow.sdk import Connection
from psycopg.conninfo import conninfo_to_dict

from evenhand.airflow.dags import pipeline_dags, published_lists
from evenhand.airflow.job import Plan
from evenhand.airflow.pipeline_files import remember_identity
from evenhand.config.load import load_pipeline
from evenhand.config.schedule import pipeline_files
from evenhand.publish.targets.postgres import Postgres
from evenhand.storage import Location
from tests.support.airflow import CHECKOUT, airflow_environment, write_pipeline


def nightly_dags(folder):
    dags = pipeline_dags(folder).items()
    return {name.removeprefix("evenhand_"): dag for name, dag in dags if "." not in name}


def test_the_checkouts_dag_file_gives_sound_dags_and_imports_nothing_heavy(tmp_path):
    script = """if True:
        import runpy, sys
        from airflow.sdk import DAG
        found = runpy.run_path(sys.argv[1]).values()
        print(*sorted(d.dag_id for d in found if isinstance(d, DAG) and "broken" not in d.tags))
        heavy = {"pyspark", "mlflow", "great_expectations", "numba", "pandas", "pyarrow"}
        print("heavy:", *heavy & set(sys.modules))
    """
    command = [sys.executable, "-c", script, CHECKOUT / "dags" / "evenhand_dags.py"]
    printed = subprocess.check_output(command, env=airflow_environment(tmp_path), text=True)
    dags, heavy = printed.splitlines()[-2:]
    names = [load_pipeline(file).name for file in pipeline_files(CHECKOUT / "conf")]
    assert names
    assert {f"evenhand_{name}" for name in names} <= set(dags.split())
    assert heavy == "heavy:"


def test_training_and_popularity_run_side_by_side_within_the_files_limits(tmp_path):
    schedule = {"retries": 4, "timeout_minutes": 30, "pool": "spark", "start_date": "2030-01-01"}
    write_pipeline(tmp_path, schedule=schedule)
    dag = pipeline_dags(tmp_path)["evenhand_shop"]
    for name in ("train", "popularity"):
        task = dag.get_task(name)
        assert (task.upstream_task_ids, task.downstream_task_ids) == ({"validate"}, {"rerank"})
        assert (task.pool, task.max_active_tis_per_dag) == ("spark", 1)
    limits = {(task.retries, task.execution_timeout, task.start_date) for task in dag.tasks}
    assert limits == {(4, dt.timedelta(minutes=30), None)}
    assert dag.get_task("announce").outlets == [published_lists("shop")]


def test_only_a_file_with_a_compare_section_gets_a_comparison(tmp_path):
    write_pipeline(tmp_path, "shop")
    write_pipeline(tmp_path, "films", file="films.yml", compare={})
    dags = pipeline_dags(tmp_path)
    assert [name for name in dags if name.endswith(".compare")] == ["evenhand_films.compare"]
    assert not dags["evenhand_films.compare"].timetable.can_be_scheduled


def test_broken_files_hide_no_dag_and_keep_their_own_schedule(tmp_path):
    write_pipeline(tmp_path, "shop")
    write_pipeline(tmp_path, "films", "a.yaml", kk=3, schedule={"cron": "0 5 * * *"})
    (tmp_path / "half written.yaml").write_text("name: [")
    write_pipeline(tmp_path, "twin", "twin.yaml")
    write_pipeline(tmp_path, "twin", "twin copy.yaml")
    dags = nightly_dags(tmp_path)
    assert [name for name, dag in dags.items() if "broken" not in dag.tags] == ["shop"]
    assert set(dags) == {"shop", "films", "half_written", "twin"}
    assert "kk is not a setting" in dags["films"].description
    assert "both named twin" in dags["twin"].get_task("plan").problem
    assert any(tag.startswith("mend a.yaml: kk is not a setting") for tag in dags["films"].tags)
    assert "kk is not a setting" in dags["films"].doc_md
    assert dags["films"].timetable.cron == "0 5 * * *"
    assert dags["films"].task_ids == dags["shop"].task_ids


SOUND = "name: shop\nsource:\n  path: log.csv\nschedule:\n  cron: 0 5 * * *\nk: 5\n"


@pytest.mark.parametrize(
    ("right", "typo", "has_run"),
    [
        ("k: 5", "k: [5", False),
        ("  path", "\tpath", False),
        ("source:", "source", False),
        ("name: shop", "name shop", True),
        ("name:", "nmae:", True),
        ("  cron: 0", "  cron: *", True),
        (SOUND, "", True),
    ],
)
def test_a_typo_fails_the_nights_of_the_pipeline_whatever_the_files_name(
    tmp_path, home, right, typo, has_run
):
    path = tmp_path / "production.yaml"
    path.write_text(SOUND)
    if has_run:
        remember_identity(path, load_pipeline(path), str(home))
    path.write_text(SOUND.replace(right, typo))
    ((name, dag),) = nightly_dags(tmp_path).items()
    assert (name, dag.timetable.cron) == ("shop", "0 5 * * *")
    assert "production.yaml" in dag.get_task("plan").problem


def test_an_emptied_file_gives_way_to_the_one_that_its_pipeline_moved_to(tmp_path, home):
    old = write_pipeline(tmp_path, file="a.yaml")
    remember_identity(old, load_pipeline(old), str(home))
    old.write_text("# Moved to b.yaml.")
    write_pipeline(tmp_path, file="b.yaml")
    assert nightly_dags(tmp_path)["shop"].get_task("plan").problem is None


def test_yaml_files_about_other_things_make_no_dag(tmp_path):
    write_pipeline(tmp_path)
    (tmp_path / "compose.yaml").write_text("name: shop\nservices:\n  web: {image: shop}\n")
    (tmp_path / "environment.yml").write_text("name: shop\nchannels: []\ndependencies: []\n")
    (tmp_path / "sources.yml").write_text("version: 2\nsources: []\n")
    (tmp_path / "list.yaml").write_text("- a\n")
    (tmp_path / "binary.yaml").write_bytes(b"\xff\x00")
    assert {name: dag.tags for name, dag in nightly_dags(tmp_path).items()} == {
        "shop": {"evenhand"}
    }


def test_a_relative_home_does_not_depend_on_the_working_directory(tmp_path, monkeypatch):
    write_pipeline(tmp_path / "conf")
    monkeypatch.setenv("EVENHAND_HOME", "state")
    monkeypatch.chdir("/")
    dag = pipeline_dags(tmp_path / "conf")["evenhand_shop"]
    assert dag.get_task("plan").home == str(tmp_path / "state")


@pytest.mark.parametrize("file", pipeline_files(CHECKOUT / "conf"), ids=lambda file: file.name)
def test_a_plan_keeps_every_setting(tmp_path, file):
    asked = {"publish": True, "force": False, "overrides": ("k=5",), "file": file, "by": "ann"}
    plan = Plan(pipeline=load_pipeline(file), id="a", date="2024-01-01", **asked)
    plan.write(Location.of(tmp_path / "plan.json"))
    assert Plan.read(Location.of(tmp_path / "plan.json")).run == plan.run
    assert {name: getattr(plan.run, name) for name in asked} == asked


def test_a_connection_becomes_an_address_whatever_its_password():
    extra = '{"sslmode": "require", "cursor": "dictcursor"}'
    connection = Connection(
        conn_id="lists", host="db", schema="shop", login="me", password="p@ '/%", extra=extra
    )
    (address,) = Postgres(table="lists").variables_for(connection).values()
    assert conninfo_to_dict(address) == {
        "host": "db",
        "dbname": "shop",
        "user": "me",
        "password": "p@ '/%",
        "sslmode": "require",
    }
