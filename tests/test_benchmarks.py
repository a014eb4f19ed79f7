"""The benchmarks are too slow for the suite, but a change must not break their imports."""

from importlib import import_module
from pathlib import Path

import pytest

# These run in environments of their own, with the libraries that they measure.
ELSEWHERE = {"fairdiverse_rerankers", "rectools_models", "replay_als"}
NAMES = {file.stem for file in Path(__file__).parents[1].glob("benchmarks/[a-z]*.py")} - ELSEWHERE


@pytest.mark.parametrize("name", sorted(NAMES))
def test_a_benchmark_can_be_imported(name):
    assert import_module(f"benchmarks.{name}").__doc__
