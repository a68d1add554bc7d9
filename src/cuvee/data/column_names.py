"""Common column names, and name matching that ignores letter case and punctuation."""

import re
from collections.abc import Iterable
from functools import lru_cache


def _add_id_suffixes(*stems: str) -> tuple[str, ...]:
    return tuple(name for stem in stems for name in (f"{stem}id", stem))


NAME_TIERS: dict[str, tuple[tuple[str, ...], ...]] = {
    "user": (
        _add_id_suffixes("user"),
        (*_add_id_suffixes("customer", "cust", "member", "reviewer"), "uid", "useridx", "userindex"),
        ("username", "useremail", "customeremail"),
        (*_add_id_suffixes("visitor", "client", "account", "person"), "email"),
        ("sessionid",),
    ),
    "item": (
        _add_id_suffixes("item"),
        (
            *_add_id_suffixes("movie", "product", "film", "book", "article", "song", "track", "video", "game"),
            *_add_id_suffixes("anime", "joke", "business", "recipe"),
            *("iid", "itemidx", "itemindex", "sku", "asin", "isbn", "stockcode"),
        ),
        ("parentasin", "movietitle"),
        _add_id_suffixes("artist", "document", "doc", "page", "content", "ad"),
    ),
    "target": (
        ("rating", "ratings", "target"),
        ("bookrating", "userrating", "stars", "starrating", "label", "click", "clicked", "isclick", "liked"),
        ("overall", "score"),
    ),
    "time": (
        (
            *("timestamp", "time", "datetime", "date", "ts", "ratedat", "createdat", "eventtime", "unixreviewtime"),
            *("unixtimestamp", "ratingtimestamp", "timestampms", "ratingdate", "reviewdate", "invoicedate"),
            *("orderdate", "orderedat", "purchasedate", "purchasedat", "transactiondate"),
        ),
    ),
    "weight": (("weight",),),
}
"""For each role, its normalized column names. A name takes precedence over the names in later tiers."""
COMMON_NAMES: dict[str, tuple[str, ...]] = {role: sum(tiers, ()) for role, tiers in NAME_TIERS.items()}
"""For each role, its normalized column names in order of precedence."""
INDEX_COLUMN_NAMES = ("Unnamed: 0", "__index_level_0__", "column_1")
"""The names of an exported pandas index."""

_ID_STEMS = "|".join(
    (
        *("transaction", "order", "invoice", "receipt", "basket", "cart", "session", "visit", "event", "request"),
        *("impression", "review", "row", "user", "customer", "visitor", "item", "product", "movie", "category"),
        *("parent", "brand", "store", "shop", "seller", "campaign", "device", "site"),
    )
)
ID_COLUMN_PATTERN = re.compile(
    rf"(?i:(^|[\W_])(id|uuid|guid|code|zip)$|(zip|post)code$|({_ID_STEMS})[\W_]?(id|no|number)$)|[a-z]I[dD]$"
)
"""Matches the name of a column that holds identifiers, even if they are numbers."""


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return the letters and digits of `name` in lower case, or `name` if it has none."""
    return "".join(filter(str.isalnum, name.casefold())) or name


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """Return the column with the earliest of `names`, ignoring case and punctuation unless `names[0]` is exact."""
    columns = list(columns)
    if names and names[0] in columns:
        return names[0]
    by_normalized_name = {normalize_name(column): column for column in reversed(columns)}
    matches = (by_normalized_name.get(normalize_name(name)) for name in names)
    return next((match for match in matches if match is not None), None)
