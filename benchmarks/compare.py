"""`evenhand compare` with 50 re-ranking settings, as a multiple of one `evenhand run`.

Both are whole commands on Online Retail, from an empty home. The run has the default chain, which
makes it the cheapest one to be measured against.
"""

import tempfile
from pathlib import Path

import yaml

from benchmarks.checkouts import this_checkout
from benchmarks.harness import measure, real_data
from evenhand.recommend.rerankers.calibrated import Calibrated
from evenhand.recommend.rerankers.eqnet import EqNet
from evenhand.recommend.rerankers.fair import Fair
from evenhand.recommend.rerankers.prices import Prices
from evenhand.recommend.rerankers.xquad import XQuad

GRID = [
    {"type": kind().type, kind.strength_name: list(kind.ladder[-10:])}
    for kind in (EqNet, Fair, Prices, XQuad, Calibrated)
]


def main() -> None:
    config = {
        "name": "shop",
        "source": {
            "path": f"{real_data()}/online-retail/*.csv",
            "columns": {"user": "CustomerID", "item": "StockCode", "time": "InvoiceDate"},
            "filter": "CustomerID is not null and Quantity > 0",
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        run = this_checkout().run(Path(folder), config)
        path = Path(folder) / "grid.yaml"
        path.write_text(yaml.safe_dump(config | {"compare": {"rerank": GRID}}))
        home = {"EVENHAND_HOME": f"{folder}/other-home", "MLFLOW_TRACKING_URI": ""}
        grid = measure("-m", "evenhand", "compare", str(path), "--json", **home)
    settings = sum(point["method"] != "base" for point in grid.result["points"])
    print(f"one run      {run.seconds:6.1f} s")
    print(f"{settings} settings  {grid.seconds:6.1f} s  {grid.seconds / run.seconds:.2f} × one run")


if __name__ == "__main__":
    main()
