"""Runs one of FairDiverse's re-rankers for `guarantees.py`, in an environment of its own.

The arguments are a folder with `input.npz`, the re-ranker's name, k and its settings as JSON. It
prints the lists, and the seconds that re-ranking alone took.
"""

import json
import os
import sys
import time
from functools import partialmethod
from pathlib import Path

import cvxpy
import numpy as np
from fairdiverse.recommendation import rerank_model


def main() -> None:
    folder, name, k, settings = sys.argv[1:]
    os.chdir(folder)
    given = np.load("input.npz")
    scores, suppliers = given["scores"], given["suppliers"]
    # FairDiverse reads each item's supplier from this file.
    dataset = Path("recommendation", "processed_dataset", "given")
    dataset.mkdir(parents=True)
    (dataset / "iid2pid.json").write_text(json.dumps(dict(enumerate(suppliers.tolist()))))
    sizes = np.bincount(suppliers)
    config = {"dataset": "given", "item_num": len(suppliers), "group_num": len(sizes)}
    reranker = getattr(rerank_model, name)(config | json.loads(settings))
    # P-MMF aims at each supplier's share of the items, with a little slack. The constructor takes
    # no array, and its default would ask for all places for each.
    reranker.weights = (1 + 1 / len(sizes)) * sizes / sizes.sum()

    # P-MMF names no solver, and CVXPY would take Gurobi, whose free licence is too small for it.
    cvxpy.Problem.solve = partialmethod(cvxpy.Problem.solve, solver=cvxpy.OSQP)

    started = time.perf_counter()
    lists = reranker.rerank(scores, int(k))
    seconds = time.perf_counter() - started
    rows = [np.asarray(lists[user]).tolist() for user in range(len(scores))]
    print(json.dumps({"lists": rows, "seconds": seconds}))


if __name__ == "__main__":
    main()
