"""A generated event log with planted structure, and list helpers for the tests that use it."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

CATEGORY_COUNT, ITEM_COUNT, USER_COUNT, DAY_COUNT = 8, 480, 400, 60
START = datetime(2024, 1, 1)
TRENDING_ITEMS = ["item-400", "item-401", "item-402"]
"""They have almost no events before the last tenth of the period."""


def format_user(index):
    return f"customer-{index:03d}"


def format_item(index):
    return f"item-{index:03d}"


def get_category(identifier):
    """Return the category of an item, or the preferred category of a user."""
    return int(identifier.rpartition("-")[2]) % CATEGORY_COUNT


def get_successor(item):
    """Return the item that often follows `item`, which is in the same category."""
    return format_item((int(item.rpartition("-")[2]) + 7 * CATEGORY_COUNT) % ITEM_COUNT)


def generate_log(seed=0, events_per_user=22):
    """Return user, item and time. An event is a repeat, the last item's successor, a trend or a preferred item."""
    random, rows = np.random.default_rng(seed), []
    popularity = 1 / np.arange(3, 3 + ITEM_COUNT // CATEGORY_COUNT)
    for user in range(USER_COUNT):
        days, items = np.sort(random.uniform(0, DAY_COUNT, random.poisson(events_per_user) + 2)), []
        ranks = random.choice(len(popularity), len(days), p=popularity / popularity.sum())
        for day, rank, draw in zip(days, ranks, random.random(len(days)), strict=True):
            if items and draw < 0.2:
                item = items[random.integers(len(items))]
            elif items and draw < 0.5:
                item = get_successor(items[-1])
            elif day > 0.9 * DAY_COUNT and draw < 0.7:
                item = TRENDING_ITEMS[random.integers(len(TRENDING_ITEMS))]
            else:
                category = user % CATEGORY_COUNT if draw < 0.95 else random.integers(CATEGORY_COUNT)
                item = format_item(rank * CATEGORY_COUNT + category)
            items.append(item)
            rows.append((format_user(user), item, START + timedelta(seconds=int(day * 86_400))))
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row").sort("time", maintain_order=True)


def generate_items():
    """Return the item table. One item in 100 has the brand "rare"."""
    index = np.arange(ITEM_COUNT)
    return pl.DataFrame(
        {
            "item": list(map(format_item, index)),
            "title": [f"Product {number}" for number in index],
            "category": [f"c{number % CATEGORY_COUNT}" for number in index],
            "brand": np.where(index % 100 == 37, "rare", np.where(index % 3, "acme", "bolt")),
            "price": (index * 37 % 100) + 0.5,
        }
    )


def collect_lists(table, key="user", value="item"):
    """Return each list of `table` by its key."""
    return dict(table.group_by(key, maintain_order=True).agg(value).iter_rows())


def compute_overlap(actual, expected, columns=("user", "item")):
    """Return the fraction of the rows of `expected` whose `columns` are in `actual`."""
    return len(expected.join(actual, on=columns, how="semi")) / len(expected)
