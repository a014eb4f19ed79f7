import pytest

from tests.ingest.support import write_day


@pytest.fixture
def logs(tmp_path):
    """Three daily files, with one event each."""
    for day in (1, 2, 3):
        write_day(tmp_path / "logs", day, f"u{day},A")
    return tmp_path / "logs"
