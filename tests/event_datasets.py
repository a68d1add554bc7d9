"""Small datasets of implicit feedback, and dense views of what predictors estimate for them."""

import numpy as np

from cuvee.arrays import as_codes
from cuvee.data.dataset import Dataset, Mode, Queries

USER_COUNT, ITEM_COUNT, CLUSTER_COUNT = 301, 91, 6


def build_events(users, items, sizes=None, **columns):
    sizes = sizes or (max(users) + 1, max(items) + 1)
    modes = tuple(Mode(name=name, size=int(size)) for name, size in zip(("user", "item"), sizes, strict=True))
    codes, ones = (as_codes(users), as_codes(items)), np.ones(len(users), np.float32)
    columns |= {"time": np.asarray(columns["time"], np.float64)} if "time" in columns else {}
    return Dataset(modes=modes, codes=codes, target=ones, feedback="implicit", **columns)


def generate_clustered_events():
    """Users mostly choose the items whose code equals theirs modulo 6. The last item has no events."""
    random = np.random.default_rng(0)
    is_match = np.arange(USER_COUNT)[:, None] % CLUSTER_COUNT == np.arange(ITEM_COUNT) % CLUSTER_COUNT
    users, items = np.nonzero(random.random(is_match.shape) < np.where(is_match, 0.6, 0.02))
    keep_mask = (users > 0) & (items > 0) & (items < ITEM_COUNT - 1)
    return build_events(
        users[keep_mask], items[keep_mask], (USER_COUNT, ITEM_COUNT), time=random.random(keep_mask.sum())
    )


def generate_chain_events(item_count=60, user_count=400, length=10):
    """Each user starts at a random item, and always goes on to the next code, cyclically."""
    starts = np.random.default_rng(0).integers(item_count, size=user_count)
    items = (starts[:, None] + np.arange(length)) % item_count + 1
    return build_events(np.arange(1, user_count + 1).repeat(length), items.ravel(), time=np.arange(items.size))


def estimate_all_pairs(fitted, name=None, **query_options):
    """Return the matrix of users by items of the estimate `name`, or of the main one."""
    users, items = np.indices(fitted.sizes).reshape(2, -1).astype(np.int32)
    estimates = fitted.estimate(Queries(codes=(users, items), **query_options))
    return (estimates.values[name] if name else estimates.get_main()[1]).reshape(fitted.sizes)
