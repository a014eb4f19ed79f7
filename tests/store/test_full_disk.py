"""A full disk is told in one message."""

import errno
import os

import pytest
from sqlalchemy import Engine, event

from evenhand.cli.common import explain_unexpected
from evenhand.errors import EvenhandError
from evenhand.pipeline.attempts import open_tracker
from tests.support.publishing import shop


def test_mlflows_database_on_a_full_disk_prints_no_stack_trace(client, capfd):
    def forbid_growing(connection):
        connection.connection.cursor().execute("PRAGMA max_page_count = 1")

    with open_tracker(shop()) as tracker:
        run_id = client.create_run(tracker.experiment).info.run_id
    event.listen(Engine, "engine_connect", forbid_growing)
    try:
        with pytest.raises(EvenhandError, match="disk is full"), open_tracker(shop()):  # noqa: PT012
            for number in range(100):
                client.set_tag(run_id, f"tag {number}", "x" * 5_000)
    finally:
        event.remove(Engine, "engine_connect", forbid_growing)
    assert "Traceback" not in capfd.readouterr().err


def test_a_write_to_a_full_disk_says_where_and_what_to_do(home):
    home.mkdir()
    message = str(
        explain_unexpected(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "The command")
    )
    assert f"a disk is full. {home} has " in message
    assert "TMPDIR" in message
