"""`evaluate_recommendations`: the metrics of lists from any source."""

from typing import Any, Unpack

import numpy as np
import polars as pl

from cuvee.data.column_names import find_column
from cuvee.data.dataset import ITEM, UNKNOWN, USER
from cuvee.data.io import Source, Table, open_table
from cuvee.data.io.conversion import convert_to_input_type
from cuvee.data.parsing.numbers import parse_numbers
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.schema.column_roles import infer_id_and_time_roles
from cuvee.data.sparse import Sparse
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import DataError
from cuvee.metrics.ranking import compute_catalog_metrics, score_lists
from cuvee.options import CommonOptions
from cuvee.utils.entry_points import entry_point


@entry_point(solving=False)
def evaluate_recommendations(
    recommendations: Source,
    test: Source,
    k: int = 10,
    *,
    train: Source = None,
    include_seen: bool = False,
    user: str | None = None,
    item: str | None = None,
    **options: Unpack[CommonOptions],
) -> Any:
    """Score any recommender's lists with the metrics of `Model.evaluate`.

    Parameters
    ----------
    recommendations
        A table with user and item columns. Lists are ordered by a column `rank`, else by descending `score`, else by
        their row order.
    test
        The relevant pairs of user and item. A user who has no list scores 0.
    k
        The cutoff.
    train
        The training rows. With them, the protocol is that of `Model.evaluate`: only their users are scored, a user's
        training items are not relevant, and coverage and novelty refer to their items. Without, they refer to `test`.
    include_seen
        Whether a user's training items count as relevant.
    user, item
        The names of the ID columns, where they are not common names.

    Returns
    -------
    One row with precision, recall, ndcg, map, coverage, novelty, users and unscored.

    Raises
    ------
    DataError
        If a column is missing, or no test user can be scored.
    """
    tables = [open_table(source) for source in (recommendations, test, *([] if train is None else [train]))]
    vocabularies, codes = [Vocabulary(), Vocabulary()], []
    for table in tables:
        table_codes = []
        for mode, role in enumerate(("user", "item")):
            choices = {
                name: column and find_column(table.columns, column) for name, column in (("user", user), ("item", item))
            }
            column = str(infer_id_and_time_roles(table, choices, role).modes[mode])
            vocabularies[mode], mode_codes = vocabularies[mode].extend_and_encode(table[column])
            table_codes.append(mode_codes)
        codes.append(table_codes)
    shape = vocabularies[USER].size, vocabularies[ITEM].size
    (list_users, list_items), (test_users, test_items), reference_codes = codes[0], codes[1], codes[-1]
    reference = Sparse.from_pairs(reference_codes[USER], reference_codes[ITEM], shape)

    is_relevant = (test_users != UNKNOWN) & (test_items != UNKNOWN)
    if train is not None:
        is_relevant &= np.diff(reference.indptr)[test_users] > 0
        is_relevant &= include_seen | ~reference.contains(test_users, test_items)
    relevant = Sparse.from_pairs(test_users[is_relevant], test_items[is_relevant], shape)
    users = np.flatnonzero(np.diff(relevant.indptr)).astype(np.int32)
    if not len(users):
        raise DataError(f"No user in {tables[1].name} has a relevant item.")

    lists = pl.DataFrame({"user": list_users, "item": list_items, "key": _read_sort_keys(tables[0])})
    lists = lists.filter(pl.col("item") != UNKNOWN).sort("user", "key", maintain_order=True)
    lists = lists.unique(["user", "item"], keep="first", maintain_order=True)
    lists = lists.with_columns(position=pl.int_range(pl.len()).over("user")).filter(pl.col("position") < k)
    items = np.zeros((shape[USER], int(lists["position"].to_numpy().max(initial=0)) + 1), np.int32)
    items[lists["user"].to_numpy(), lists["position"].to_numpy()] = lists["item"].to_numpy()

    metrics = {name: float(values.mean()) for name, values in score_lists(items[users], users, relevant, k).items()}
    user_counts = np.bincount(reference.indices, minlength=shape[ITEM])
    catalog_metrics = compute_catalog_metrics(items[users], user_counts, np.count_nonzero(np.diff(reference.indptr)))
    if train is not None:  # items that only the test has are not in the catalog
        catalog_metrics["coverage"] *= (shape[ITEM] - 1) / len(np.union1d(reference.indices, list_items))
    unscored_count = len(np.unique(test_users[test_users != UNKNOWN])) - len(users)
    result = pl.DataFrame([metrics | catalog_metrics | {"users": len(users), "unscored": unscored_count}])
    return convert_to_input_type(result, recommendations, test)


def _read_sort_keys(table: Table) -> np.ndarray:
    for name, sign in (("rank", 1), ("score", -1)):
        if column := find_column(table.columns, name):
            with table.locate_errors():
                return sign * parse_numbers(table[column], ParseOptions().with_read_options())
    return np.zeros(table.row_count)
