"""A whole `evenhand run` on Tokyo with each model, as a multiple of the run with `als`.

Name models, as in `python -m benchmarks.places irenmf geobpr`, to time only those.
"""

import sys

from benchmarks.checkouts import this_checkout
from benchmarks.harness import real_data
from benchmarks.place_tables import MODELS, tokyo
from evenhand.models.als import Als
from evenhand.models.base import Model


def seconds(model: Model) -> float:
    config = tokyo(real_data()).model_dump(mode="json", exclude_unset=True)
    return this_checkout().night(config | {"model": model.model_dump(mode="json")}).seconds


def main() -> None:
    models = {model.type: model for model in (*MODELS.values(), tokyo(real_data()).model)}
    wanted = sys.argv[1:] or [name for name in models if name not in ("als", "popular")]
    baseline = seconds(Als())
    print(f"{'als':<10}{baseline:6.1f} s", flush=True)
    for name in wanted:
        taken = seconds(models[name])
        print(f"{name:<10}{taken:6.1f} s  {taken / baseline:.2f} × als", flush=True)


if __name__ == "__main__":
    main()
