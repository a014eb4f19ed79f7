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
