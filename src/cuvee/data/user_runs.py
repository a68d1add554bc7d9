"""Queries grouped by user, so that work on a user's history is done once."""

from typing import NamedTuple, Self

import numpy as np

from cuvee.arrays import Codes, Floats, Longs, as_codes
from cuvee.kernels.indexing import find_runs

_MIN_MEAN_RUN_LENGTH = 8


class UserRuns(NamedTuple):
    """Runs of consecutive queries that have the same user."""

    order: Longs | slice
    """Arranges the queries in runs."""
    users: Codes
    """The user of each run."""
    rows: Codes
    """For each arranged query, the index of its run."""

    @classmethod
    def from_users(cls, users: Codes) -> Self:
        """Return the runs of `users`, which are sorted unless they come in long runs, as the candidates of lists do."""
        order: Longs | slice = slice(None)
        run_users, rows = np.empty(len(users), np.int32), np.empty(len(users), np.int32)
        run_count = find_runs(as_codes(users), run_users, rows)
        if run_count > 1 + len(users) // _MIN_MEAN_RUN_LENGTH:
            order = np.argsort(users, kind="stable")
            run_count = find_runs(as_codes(users[order]), run_users, rows)
        return cls(order, run_users[:run_count], rows)

    def unsort(self, values: Floats) -> Floats:
        """Return `values`, which follow the arranged queries along their last axis, in the queries' order."""
        if isinstance(self.order, slice):
            return values
        result = np.empty_like(values)
        result[..., self.order] = values
        return result
