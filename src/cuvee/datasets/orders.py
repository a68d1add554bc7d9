"""A generated order log of a shop, for the demonstration and the tutorial."""

from itertools import product

import numpy as np
import polars as pl
from numpy.random import Generator

from cuvee.arrays import Doubles, Longs
from cuvee.datasets.synthetic import MAX_COUNT, Generated
from cuvee.utils.memory import check_available_memory
from cuvee.utils.validation import check_integer

_START_TIME, _DAY_COUNT, _SECONDS_PER_DAY = 1_735_689_600, 182, 86_400
"""Twenty-six weeks from the start of 2025."""
_ROWS_PER_USER, _MEAN_BASKET_SIZE, _BATCH_SIZE = 24, 3.5, 4096
_NEW_PRODUCT_FRACTION, _NEW_USER_FRACTION, _TRENDING_FRACTION = 0.2, 0.4, 0.3
_LAUNCH_DECAY_DAYS, _TREND_WIDTH_DAYS = 20, 12
_SAME_CATEGORY_PROBABILITY, _REPEAT_PROBABILITY = 0.6, 0.55
_REGIONS = ("north", "east", "south", "west")

_FLAVORS = ("Vanilla", "Ginger", "Orange", "Hazelnut", "Cinnamon", "Mint", "Honey", "Cherry")
_SCENTS = ("Lavender", "Cedar", "Lemon", "Rose", "Sea Salt", "Fig", "Jasmine", "Sandalwood")
_COLORS = ("Slate", "Ivory", "Navy", "Olive", "Mustard", "Coral", "Striped", "Floral")
_CATEGORIES = {
    # name: (median price, whether its products are bought again, variants, product types)
    "coffee": (9, True, _FLAVORS, ("Coffee Beans", "Ground Coffee", "Coffee Pods", "Cold Brew", "Coffee Syrup")),
    "tea": (6, True, _FLAVORS, ("Black Tea", "Green Tea", "Rooibos", "Chai", "Oolong")),
    "snacks": (4, True, _FLAVORS, ("Chocolate", "Biscuits", "Granola", "Fudge", "Oat Bars")),
    "bath": (7, True, _SCENTS, ("Soap", "Shampoo", "Hand Cream", "Bath Salts", "Body Oil")),
    "fragrance": (14, True, _SCENTS, ("Candle", "Diffuser", "Tea Lights", "Room Spray", "Incense")),
    "tableware": (15, False, _COLORS, ("Mug", "Teapot", "Bowl", "Plate", "Jug")),
    "textiles": (26, False, _COLORS, ("Cushion", "Blanket", "Apron", "Tablecloth", "Towel")),
    "stationery": (8, False, _COLORS, ("Notebook", "Planner", "Pen", "Card Set", "Pencil Case")),
    "garden": (18, False, _COLORS, ("Plant Pot", "Watering Can", "Lantern", "Bird Feeder", "Gloves")),
    "bags": (32, False, _COLORS, ("Tote Bag", "Backpack", "Lunch Bag", "Wallet", "Travel Pouch")),
}
_SHAPE = len(_CATEGORIES), 8, 5
"""The numbers of categories, of variants in a category, and of product types in a category."""
_CATEGORY_CODES, _VARIANT_CODES, _TYPE_CODES = np.indices(_SHAPE).reshape(3, -1)
_PRODUCT_COUNT = len(_CATEGORY_CODES)


def generate_orders(rows: int, *, seed: int = 0) -> Generated:
    """Generate 26 weeks of a shop's order lines, with its customers and its 400 products.

    A customer prefers some categories, variants and product types, and buys consumables again. The lines of a basket
    share a time and often a category. Some products have a peak in demand, and some are launched during the period.

    Parameters
    ----------
    rows
        The number of order lines.
    seed
        The random seed.

    Returns
    -------
    Generated
        The tables `rows` (user, item, time), `users` (user, region, joined) and `items` (item, title, category, price).

    Raises
    ------
    SettingError
        If `rows` is out of range.
    """
    row_count = check_integer("rows", rows, 1, MAX_COUNT)
    generator = np.random.default_rng(check_integer("seed", seed, 0))
    check_available_memory(150.0 * row_count, f"Generating {row_count:,} order lines", "Reduce rows.")
    user_count = row_count // _ROWS_PER_USER + 1
    join_days = generator.integers(_DAY_COUNT, size=user_count) * (generator.random(user_count) < _NEW_USER_FRACTION)
    regions = generator.integers(len(_REGIONS), size=user_count)
    users, seconds = _sample_baskets(generator, row_count, join_days)
    items = _sample_items(generator, users, seconds, regions)
    orders = pl.DataFrame({"user": users + 1, "item": items + 1, "time": (seconds + _START_TIME) * 1000})
    customers = pl.DataFrame(
        {
            "user": np.arange(1, user_count + 1),
            "region": pl.Series(_REGIONS).gather(regions),
            "joined": pl.Series(join_days + _START_TIME // _SECONDS_PER_DAY).cast(pl.Date),
        }
    )
    return Generated(
        orders.cast({"user": pl.Int32, "item": pl.Int32, "time": pl.Datetime("ms")}),
        customers.cast({"user": pl.Int32}),
        _build_products(generator),
    )


def _sample_baskets(generator: Generator, row_count: int, join_days: Longs) -> tuple[Longs, Longs]:
    """Return the user and the seconds since `_START_TIME` of each row, sorted by user and then by time."""
    baskets = np.cumsum(generator.random(row_count) < 1 / _MEAN_BASKET_SIZE)
    activity = generator.lognormal(0, 0.7, len(join_days)) * (_DAY_COUNT - join_days)
    users = generator.choice(len(join_days), baskets[-1] + 1, p=activity / activity.sum())
    days = generator.integers(join_days[users], _DAY_COUNT)
    seconds = days * _SECONDS_PER_DAY + generator.integers(7 * 3600, 23 * 3600, len(days))
    order = np.lexsort((seconds, users))[baskets]
    return users[order], seconds[order]


def _sample_log_demand(generator: Generator) -> Doubles:
    """Return days by products: the log of the demand, which is -inf before a product's launch."""
    days = np.arange(_DAY_COUNT)[:, None]
    is_new, is_trending = generator.random((2, _PRODUCT_COUNT)) < [[_NEW_PRODUCT_FRACTION], [_TRENDING_FRACTION]]
    launch_days, peak_days = generator.integers(_DAY_COUNT, size=(2, _PRODUCT_COUNT))
    launch_effect = np.where(days < launch_days, -np.inf, 1.5 * np.exp((launch_days - days) / _LAUNCH_DECAY_DAYS))
    trend_effect = 2 * np.exp(-0.5 * ((days - peak_days) / _TREND_WIDTH_DAYS) ** 2)
    return generator.normal(0, 0.7, _PRODUCT_COUNT) + np.where(is_new, launch_effect, 0) + is_trending * trend_effect


def _sample_items(generator: Generator, users: Longs, seconds: Longs, regions: Longs) -> Longs:
    """Return the product index of each row."""
    row_count, log_demand = len(users), _sample_log_demand(generator)
    category_tastes, variant_tastes, type_tastes = (generator.normal(size=(len(regions), size)) for size in _SHAPE)
    category_tastes += 0.4 * generator.normal(size=(len(_REGIONS), _SHAPE[0]))[regions]
    starts_user = np.diff(users, prepend=-1) != 0
    starts_basket = starts_user | (np.diff(seconds, prepend=-1) != 0)
    baskets = np.cumsum(starts_basket) - 1
    basket_tastes = category_tastes[users[starts_basket]]
    basket_categories = (1.2 * basket_tastes + generator.gumbel(size=basket_tastes.shape)).argmax(axis=1)
    is_constrained = generator.random(row_count) < _SAME_CATEGORY_PROBABILITY

    items = np.empty(row_count, np.int64)
    for start in range(0, row_count, _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        logits = log_demand[seconds[batch] // _SECONDS_PER_DAY] + category_tastes[users[batch]][:, _CATEGORY_CODES]
        logits += variant_tastes[users[batch]][:, _VARIANT_CODES] + 0.5 * type_tastes[users[batch]][:, _TYPE_CODES]
        is_other_category = basket_categories[baskets[batch], None] != _CATEGORY_CODES
        logits[is_constrained[batch, None] & is_other_category] = -np.inf
        items[batch] = (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)

    # A repeat copies a random row of the user's earlier baskets, if that row is a consumable.
    user_starts, basket_starts = (
        np.maximum.accumulate(np.arange(row_count) * is_start) for is_start in (starts_user, starts_basket)
    )
    earlier_items = items[generator.integers(user_starts, np.maximum(basket_starts, user_starts + 1))]
    is_consumable = np.array([is_repeated for _, is_repeated, *_ in _CATEGORIES.values()])[_CATEGORY_CODES]
    is_repeat = (basket_starts > user_starts) & (generator.random(row_count) < _REPEAT_PROBABILITY)
    return np.where(is_repeat & is_consumable[earlier_items], earlier_items, items)


def _build_products(generator: Generator) -> pl.DataFrame:
    rows = [
        (f"{variant} {product_type}", category, median_price)
        for category, (median_price, _, variants, product_types) in _CATEGORIES.items()
        for variant, product_type in product(variants, product_types)
    ]
    table = pl.DataFrame(rows, ["title", "category", "price"], orient="row")
    prices = (table["price"] * pl.Series(generator.lognormal(0, 0.35, _PRODUCT_COUNT))).ceil() - 0.05
    return table.select(
        pl.int_range(1, pl.len() + 1, dtype=pl.Int32).alias("item"), "title", "category", prices.round(2)
    )
