"""Kernels are cached where they can be, and never run code from before an upgrade."""

import json
import os
import subprocess
import sys

HELPERS = """
import numpy as np
from evenhand.deferred import njit

IMPORTED, ATTRIBUTE, TABLE = {imported}, {attribute}, np.array([{table}])

@njit(cache=True)
def inner():
    return {inner}

@njit(cache=True)
def middle():
    return inner()
"""
KERNELS = """
import json
from evenhand.deferred import njit
from shop import helpers
from shop.helpers import IMPORTED, TABLE, middle

@njit(cache=True)
def calling():
    return middle()

@njit(cache=True)
def importing():
    return IMPORTED

@njit(cache=True)
def reading():
    return helpers.ATTRIBUTE

@njit(cache=True)
def indexing():
    return TABLE[0]

def main():
    kernels = calling, importing, reading, indexing
    print(json.dumps([[int(kernel()), len(kernel.stats.cache_hits)] for kernel in kernels]))
"""


def test_a_kernel_is_compiled_again_only_if_something_in_it_has_changed(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "kernels.py").write_text(KERNELS)

    def results_and_cache_hits(value):
        values = dict.fromkeys(("inner", "imported", "attribute", "table"), value)
        (tmp_path / "shop" / "helpers.py").write_text(HELPERS.format(**values))
        command = [sys.executable, "-B", "-c", "import shop.kernels; shop.kernels.main()"]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    assert results_and_cache_hits(1) == [[1, 0]] * 4
    assert results_and_cache_hits(1) == [[1, 1]] * 4
    assert results_and_cache_hits(2) == [[2, 0]] * 4


def test_kernels_run_where_numba_has_nowhere_to_cache():
    script = (
        "import evenhand.dataset.folds, evenhand.models.als\n"
        "from evenhand.deferred import njit\n"
        "assert njit(cache=True)(lambda x: x + 1)(1) == 2"
    )
    # This locator suits only zipped modules, so Numba finds none, as on a read-only machine.
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "ZipCacheLocator"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
