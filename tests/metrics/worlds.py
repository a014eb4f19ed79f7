"""Turns an oracle's world into the package's tables, and holds the worked check-in example."""

import random

import pandas as pd

from evenhand.dataset.catalogue import Catalogue
from evenhand.metrics.evaluator import Evaluator
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from evenhand.spark.tables import list_column
from tests.metrics.oracle import World

CITY = World(
    history={"1": "AAB", "2": "ABC", "3": "ADEF"},
    truth={"1": "CD", "2": "D", "3": "C", "4": "BE"},
    places={
        "A": (35.60, 139.70),
        "B": (35.62, 139.72),
        "C": (35.65, 139.70),
        "D": (35.70, 139.75),
        "E": (35.68, 139.80),
        "F": (35.75, 139.65),
    },
    categories=dict(A="transport", B="food", C="transport", D="food", E="park", F="food"),  # noqa: C408
    category_events={"park": 2, "food": 7, "transport": 8},
)
CITY_LISTS = {
    "pop": {"1": "CD", "2": "DE", "3": "BC", "4": "AB"},
    "ib": {"1": "CD", "2": "DE", "3": "BC"},
}


def random_world(seed, users=12, items=9):
    """With cold users and items, missing and short lists, and places that lack details."""
    rng = random.Random(seed)
    names = [str(item) for item in range(items)]

    def some(pool, most):
        return {
            str(u): rng.sample(pool, rng.randint(0, min(most, len(pool)))) for u in range(users)
        }

    world = World(
        history=some(names, 4) | {"first": names[:1]},
        truth=some([*names, "new"], 6) | {"last": ["new"]},
        places={x: (rng.uniform(-40, 40), rng.uniform(140, 220) - 360) for x in names[::2]},
        categories={x: rng.choice("abc") for x in names[1:]},
        category_events={name: rng.randint(1, 2) for name in "cab"},
    )
    return world, {label: some([*names, "odd"], 7) for label in ("base", "other")}


def numbered(world, lists_by_label):
    known, pop, head = world.catalogue, world.pop, world.head
    tables = {"truth": world.truth} | {list_column(x): rows for x, rows in lists_by_label.items()}
    mentioned = {item for rows in tables.values() for row in rows.values() for item in row}
    number = {item: n for n, item in enumerate([*known, *sorted(mentioned - set(known))])}
    items = pd.DataFrame({"id": known, "users": [pop[item] for item in known]})
    items["tail"] = ~items["id"].isin(head)
    if world.categories:
        items["category"] = items["id"].map(world.categories)
    if world.places:
        items[["lat", "lon"]] = [world.places.get(item, (float("nan"),) * 2) for item in known]
    users = sorted({*world.history, *world.truth})
    tables["history"] = {user: sorted(set(row)) for user, row in world.history.items()}
    columns = {
        name: Ragged.from_rows([number[item] for item in rows.get(user, [])] for user in users)
        for name, rows in tables.items()
    }
    warm = sum(1 for row in world.history.values() if row)
    return Block.of(columns), Catalogue(items, warm, len(number), world.category_events)


def measure(world, lists_by_label, k, **options):
    block, catalogue = numbered(world, lists_by_label)
    evaluator = Evaluator([*lists_by_label, "skyline"], catalogue, k, **options)
    return evaluator.result(evaluator.totals(block))
