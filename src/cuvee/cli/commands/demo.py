"""The main jobs on generated data."""

import sys
from time import perf_counter
from typing import Any

import cuvee
from cuvee.cli.app import command
from cuvee.cli.output import print_tables

_ROW_KINDS = dict.fromkeys(("local blend", "model"), "cuvee") | dict.fromkeys(
    ("popularity", "recent popularity", "buy again", "last item viewed"), "baseline"
)
"""The rows of `evaluate` that are shown for the shop."""


@command(options="seed threads")
def demo(seed: int = 0, **options: Any) -> None:
    """Predict generated ratings, then recommend for a generated shop."""
    rows, users, items = cuvee.generate_ratings(30_000, seed=seed)
    train, test = cuvee.split(rows, seed=seed)
    print("The first run also compiles the kernels, so it takes longer.", file=sys.stderr)
    start_time = perf_counter()
    model = cuvee.fit(train, users=users, items=items, seed=seed, quiet=True, **options)
    print(f"Fitted {len(train):,} generated ratings in {perf_counter() - start_time:.1f} s.\n")
    metrics = model.evaluate(test, **options).select("predictor", "rmse", "mae").sort("rmse").head(4)
    predictions = model.predict(test.sample(3, seed=seed).drop("time"))
    print_tables({f"errors on {len(test):,} other ratings": metrics, "predictions with 80% intervals": predictions})

    orders, _, products = cuvee.generate_orders(40_000, seed=seed)
    train, test = cuvee.split(orders, "time")
    start_time = perf_counter()
    model = cuvee.fit(train, items=products, seed=seed, quiet=True, **options)
    print(f"Fitted {len(train):,} generated order lines in {perf_counter() - start_time:.1f} s.\n")
    metrics = model.evaluate(test, include_seen=True, quiet=True, **options).sort("ndcg", descending=True)
    kinds = metrics["predictor"].replace_strict(_ROW_KINDS, default=None).alias("kind")
    metrics = metrics.select(kinds, "predictor", "ndcg", "recall", "coverage").drop_nulls("kind")
    customers = test["user"].filter(test["user"].is_in(train["user"].implode())).unique(maintain_order=True).head(2)
    lists = model.recommend(
        customers, 4, include_seen=True, max_per={"category": 2}, item_columns=["title", "category", "price"]
    )
    lists = lists.select("user", "rank", "item", "title", "category", "price", "score")
    print_tables({"top-10 lists against later orders": metrics, "lists for two customers": lists})
    print("On your data: cuvee fit orders.csv -o shop.cuvee && cuvee recommend shop.cuvee -o lists.csv")
