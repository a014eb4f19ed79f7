"""Importing Airflow reads its home and takes over logging, so both are contained here."""

import atexit
import logging
import os
import shutil
import tempfile
from unittest import mock

from tests.support.airflow import airflow_environment

_home = tempfile.mkdtemp(prefix="evenhand-airflow-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
_root = logging.getLogger()
_handlers, _level = _root.handlers[:], _root.level
with mock.patch.dict(os.environ, airflow_environment(_home), clear=True):
    import airflow  # noqa: F401

    import evenhand.airflow.dags  # noqa: F401
_root.handlers[:] = _handlers
_root.setLevel(_level)
