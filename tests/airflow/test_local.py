"""What the Airflow of `evenhand up` needs in order to run on SQLite."""

import sqlite3
import threading
from contextlib import closing, nullcontext

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.exc import OperationalError

from evenhand.airflow.local import lock_at_savepoints


@pytest.mark.parametrize("guarded", [False, True])
def test_a_savepoint_that_reads_then_writes_waits_for_another_writer(tmp_path, guarded):
    engine = create_engine(f"sqlite:///{tmp_path}/runs.db?timeout=60")
    if guarded:
        lock_at_savepoints(engine)
    with closing(sqlite3.connect(tmp_path / "runs.db", check_same_thread=False)) as scheduler:
        scheduler.executescript("PRAGMA journal_mode=WAL; CREATE TABLE runs (day)")
        scheduler.execute("INSERT INTO runs VALUES (1)")
        finish = threading.Timer(0.5, scheduler.commit)
        outcome = nullcontext() if guarded else pytest.raises(OperationalError, match="locked")
        with outcome, engine.begin() as backfill:
            if guarded:
                finish.start()
            with backfill.begin_nested():
                backfill.execute(text("SELECT * FROM runs")).all()
                backfill.execute(text("INSERT INTO runs VALUES (2)"))
        if guarded:
            finish.join()
        assert scheduler.execute("SELECT count(*) FROM runs").fetchone() == (1 + guarded,)
