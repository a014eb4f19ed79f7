"""A shop in which neither taste nor fashion alone tells what a user takes next."""

import numpy as np
import pandas as pd

ITEMS, AISLES, DAYS, WINDOW = 240, 6, 35, 7
START = pd.Timestamp("2024-01-01")
CUT = START + pd.Timedelta(days=DAYS - WINDOW)


def shop(users=400, visits=25):
    """Users favour one aisle, and each item is in fashion around a day of its own."""
    random = np.random.default_rng(0)
    user = np.repeat(np.arange(users), visits)
    day = random.uniform(0, DAYS, len(user))
    taste = np.where(np.arange(ITEMS) % AISLES == user[:, None] % AISLES, 20, 1)
    fashion = 0.05 + np.exp(-(((day[:, None] - random.uniform(0, DAYS, ITEMS)) / 6) ** 2))
    item = (np.log(taste * fashion) + random.gumbel(size=taste.shape)).argmax(axis=1)
    time = START + pd.to_timedelta((day * 86_400).astype(int), unit="s")
    return pd.DataFrame({"user": user, "item": item, "time": time, "value": 1})


def described(events):
    """Returns the events with types and prices, and tables of the items and of the users.

    A brand is an aisle, and a country is a taste for one. Colours and tiers tell nothing. Of the
    users' table, those from 1,000 on have no events.
    """
    random, item = np.random.default_rng(3), np.arange(ITEMS)
    items = pd.DataFrame({"item": item, "Brand (EU/UK)": [f"b{x}" for x in item % AISLES]})
    items["colour"] = random.choice(["red", "green", "blue"], ITEMS)
    user = np.append(np.unique(events["user"]), 1_000 + np.arange(AISLES))
    users = pd.DataFrame({"user": user, "country": [f"c{x}" for x in user % AISLES]})
    users["tier"] = random.choice(["gold", "plain"], len(users))
    types = random.choice(["purchase", "view", "cart"], len(events), p=[0.8, 0.1, 0.1])
    prices = np.round(np.exp(random.normal(2, 1, ITEMS)), 2)
    return events.assign(type=types, price=prices[events["item"]]), items, users
