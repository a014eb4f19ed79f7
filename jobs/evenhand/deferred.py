"""Stand-ins for heavy libraries, which import them on first use.

A model, a re-ranker or a delivery target has its settings and its code in one file. That file is
imported whenever a pipeline file is checked, as Airflow does every half minute, so it takes these
libraries from here and starts with `from __future__ import annotations`.
"""

from collections.abc import Callable
from functools import cached_property, partial, update_wrapper
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = [
    "F",
    "linalg",
    "njit",
    "np",
    "optimize",
    "pa",
    "pd",
    "psycopg",
    "pyspark",
    "sparse",
    "spatial",
    "special",
    "threadpoolctl",
    "vq",
]


class _Library:
    """Stands for a module, and imports it when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _load(self) -> ModuleType:
        return import_module(self._name)

    def __getattr__(self, attribute: str) -> Any:
        # Tools that look for special names on every object are not using the library.
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        found = getattr(self._load(), attribute)
        setattr(self, attribute, found)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self._name,)


class _Kernel:
    """A function that Numba compiles when it is first called, from Python or from another."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        update_wrapper(self, function)
        self._function, self._options = function, options

    @cached_property
    def _compiled(self) -> Any:
        # Numba must find NumPy itself among the function's global names.
        names = self._function.__globals__
        if isinstance(names.get("np"), _Library):
            names["np"] = names["np"]._load()
        compiled = import_module("numba").njit
        try:
            return compiled(**self._options)(self._function)
        except RuntimeError:
            # Numba has found no folder that it may write its cache to.
            return compiled(**self._options | {"cache": False})(self._function)

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return getattr(self._compiled, attribute)

    def __reduce__(self) -> str:
        """Pickles the kernel by name, as a plain function is, for the executors."""
        return self._function.__qualname__


if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    import psycopg
    import pyarrow as pa
    import pyspark
    import threadpoolctl
    from numba import njit
    from pyspark.sql import functions as F
    from scipy import linalg, optimize, sparse, spatial, special
    from scipy.cluster import vq
else:
    np, pd, pa = _Library("numpy"), _Library("pandas"), _Library("pyarrow")
    optimize, psycopg = _Library("scipy.optimize"), _Library("psycopg")
    pyspark, F = _Library("pyspark"), _Library("pyspark.sql.functions")
    sparse, spatial = _Library("scipy.sparse"), _Library("scipy.spatial")
    special, vq = _Library("scipy.special"), _Library("scipy.cluster.vq")
    linalg, threadpoolctl = _Library("scipy.linalg"), _Library("threadpoolctl")

    def njit(**options: Any) -> Callable[..., Any]:
        return partial(_Kernel, **options)
