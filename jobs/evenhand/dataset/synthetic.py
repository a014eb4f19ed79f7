"""Seeded synthetic logs, for `evenhand demo`, the tests and the benchmarks.

The shop has a long tail of items, in aisles of which each user favours two. The check-ins are in
two towns, where people favour places that are near home and well known.
"""

import datetime as dt
from pathlib import Path

import numpy as np
import pandas as pd

from evenhand.dataset import geo
from evenhand.spark.ragged import Array

FIRST_DAY = dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
DAYS = 42

# The shop

AISLES = ("Garden", "Kitchen", "Music", "Travel", "Toys", "Books", "Sport", "Crafts")
# The share of a user's events that lie in their two favourite aisles.
FAVOURITE_AISLES_SHARE = 0.8
SELLERS = 60

SHOP_PIPELINE = """\
name: demo
source:
  path: events.csv
  columns: {user: user, item: item, time: time, basket: order}
items:
  path: items.csv
  columns: {item: item, title: title, category: category}
split: {days: 7}
model: {type: auto}
rules: {fallback: trending}
rerank:
  - {type: eqnet, signal: pagerank, lambda: 10}
  - {type: eqnet, signal: popcount, lambda: 10}
  - {type: fair, p: 0.4}
guarantees:
  exposure:
    - {each: seller, at_least: 0.5, of: sales}
reasons: true
shelves:
  again: {model: {type: repeat}, rules: {repeats: true}, rerank: [], k: 5}
  similar: {for: item, rerank: [{type: prices}]}
  together: {for: item, model: {type: together}, rerank: [{type: prices}]}
  by_category: {for: category, rerank: []}
"""


def interactions(
    users: int, items: int, events: int, tastes: int = len(AISLES), seed: int = 0
) -> tuple[Array, Array]:
    """Returns the user's and the item's number for each event. Item i is in aisle i % tastes."""
    random = np.random.default_rng(seed)
    activity = random.lognormal(sigma=0.8, size=users)
    user = np.repeat(np.arange(users), random.multinomial(events, activity / activity.sum()))
    favourites = random.integers(tastes, size=(users, 2))
    aisle = np.where(
        random.random(events) < FAVOURITE_AISLES_SHARE,
        favourites[user, (random.random(events) < 0.3).astype(int)],
        random.integers(tastes, size=events),
    )
    appeal = (np.arange(items // tastes) + 3.0) ** -0.9
    rank_in_aisle = random.choice(len(appeal), events, p=appeal / appeal.sum())
    return user.astype(np.int32), (rank_in_aisle * tastes + aisle).astype(np.int32)


def synthetic_log(
    users: int = 2_000, items: int = 1_200, events: int = 50_000, days: int = DAYS, seed: int = 0
) -> pd.DataFrame:
    """Returns the shop's log, with the columns `user`, `item` and `time`, oldest first."""
    user, item = interactions(users, items, events, seed=seed)
    seconds = np.random.default_rng(seed + 1).integers(days * 86_400, size=events)
    log = pd.DataFrame(
        {
            "user": np.char.add("u", user.astype(str)),
            "item": np.char.add("i", item.astype(str)),
            "time": FIRST_DAY + pd.to_timedelta(seconds, unit="s"),
        }
    )
    return log.sort_values("time", kind="stable", ignore_index=True)


def write_shop(folder: Path) -> Path:
    """Writes the demo's log, items and pipeline file, and returns the pipeline file's path."""
    folder.mkdir(parents=True, exist_ok=True)
    log = synthetic_log()
    # What a user picks in one week makes one order.
    log["order"] = log["user"] + "-" + ((log["time"] - FIRST_DAY).dt.days // 7).astype(str)
    log.to_csv(folder / "events.csv", index=False, date_format="%Y-%m-%dT%H:%M:%SZ")
    numbers = np.unique(log["item"].str[1:].astype(int))
    ranks, aisles = np.divmod(numbers, len(AISLES))
    items = pd.DataFrame({"item": [f"i{n}" for n in numbers], "category": np.take(AISLES, aisles)})
    items["title"] = items["category"] + " no. " + (ranks + 1).astype(str)
    # A few sellers have many items, and most have a handful.
    sizes = 1 / (np.arange(SELLERS) + 3)
    sellers = np.random.default_rng(0).choice(SELLERS, len(items), p=sizes / sizes.sum())
    items["seller"] = [f"Seller {number + 1}" for number in sellers]
    items.to_csv(folder / "items.csv", index=False)
    (folder / "demo.yaml").write_text(SHOP_PIPELINE)
    return folder / "demo.yaml"


# The check-ins

TOWNS = {"Eastport": (38.72, -9.14), "Northgate": (41.16, -8.62)}
CATEGORIES = ("Food", "Shops", "Transport", "Outdoors", "Arts", "Nightlife")
DISTRICTS_PER_TOWN = 6
# How far districts scatter around a town's centre, and places and homes around a district's.
TOWN_DEGREES, DISTRICT_DEGREES = 0.05, 0.008
# At this distance from home, a place has half its appeal.
REACH_KM = 2.0
FAVOURITE_CATEGORY_BOOST = 3
UNLOCATED_SHARE = 0.02

PLACES_PIPELINE = """\
name: places
source:
  path: checkins.csv
  columns: {user: user, item: venue, time: time}
items:
  path: venues.csv
  columns: {item: venue, title: title, category: category, lat: lat, lon: lon, region: town}
model:
  type: hybrid
  models:
    - {weight: 0.2, model: {type: popgeonn}}
    - {weight: 0.8, model: {type: item_knn}}
rerank:
  - {type: fair, p: 0.5}
k: 5
rules: {max_distance_km: 25}
"""


def synthetic_checkins(
    users: int = 1_500, places: int = 1_200, events: int = 36_000, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the log (`user`, `venue`, `time`), oldest first, and the venues. Ids count from 0."""
    random = np.random.default_rng(seed)
    town_centres = np.repeat(list(TOWNS.values()), DISTRICTS_PER_TOWN, axis=0)
    districts = random.normal(town_centres, TOWN_DEGREES)
    district = random.integers(len(districts), size=places)
    coordinates = random.normal(districts[district], DISTRICT_DEGREES).round(6)
    category = random.integers(len(CATEGORIES), size=places)
    fame = random.lognormal(sigma=1.2, size=places)

    homes = random.normal(random.choice(districts, users), DISTRICT_DEGREES)
    favourite = random.integers(len(CATEGORIES), size=(users, 1))
    appeal = fame * np.where(category == favourite, FAVOURITE_CATEGORY_BOOST, 1)
    appeal /= 1 + (geo.distance_km(homes[:, None], coordinates) / REACH_KM) ** 3
    activity = random.lognormal(sigma=0.6, size=users)
    chances = activity[:, None] * appeal / appeal.sum(axis=1, keepdims=True)
    visits = random.choice(chances.size, events, p=chances.ravel() / chances.sum())
    seconds = np.sort(random.integers(DAYS * 86_400, size=events))
    times = FIRST_DAY + pd.to_timedelta(seconds, unit="s")
    log = pd.DataFrame({"user": visits // places, "venue": visits % places, "time": times})

    coordinates[random.random(places) < UNLOCATED_SHARE] = np.nan
    venues = pd.DataFrame(
        {
            "venue": np.arange(places),
            "category": np.take(CATEGORIES, category),
            "town": np.take(list(TOWNS), district // DISTRICTS_PER_TOWN),
            "lat": coordinates[:, 0],
            "lon": coordinates[:, 1],
        }
    )
    venues["title"] = venues["town"] + " " + venues["category"] + " " + venues["venue"].astype(str)
    return log, venues


def write_checkins(folder: Path) -> Path:
    """Writes the demo's log, venues and pipeline file, and returns the pipeline file's path."""
    folder.mkdir(parents=True, exist_ok=True)
    log, venues = synthetic_checkins()
    log.to_csv(folder / "checkins.csv", index=False, date_format="%Y-%m-%dT%H:%M:%SZ")
    venues.to_csv(folder / "venues.csv", index=False)
    (folder / "places.yaml").write_text(PLACES_PIPELINE)
    return folder / "places.yaml"
