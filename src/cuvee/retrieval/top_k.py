"""The best eligible items of one predictor, or of a sparse matrix product."""

import threading

import numpy as np

from cuvee.arrays import Codes, Floats, as_codes, as_floats
from cuvee.data.dataset import UNKNOWN, USER, Queries
from cuvee.data.sparse import Sparse
from cuvee.kernels.sparse_matmul import Workspace, allocate_workspace, find_top_entries
from cuvee.kernels.top_k import take_eligible
from cuvee.protocols import Eligibility, FittedPredictor, SupportsItemOrder, SupportsScoreAll, SupportsTopK, implements
from cuvee.retrieval.heaps import TopK, create_heaps, push_scores
from cuvee.retrieval.inner_product_index import TILE_SIZE
from cuvee.utils.parallel import map_batches, parallel_map, split_range

type Retriever = FittedPredictor | SupportsTopK

_ROWS_PER_BATCH = 256
_MAX_CACHED_WORKSPACES = 4
_thread_state = threading.local()


def find_top_items(predictor: Retriever, queries: Queries, count: int, eligible: Eligibility) -> Codes:
    """Return the best `count` items for each query, by the fastest method that `predictor` supports."""
    if implements(predictor, SupportsTopK):
        return predictor.find_top_items(queries, count, eligible)
    if implements(predictor, SupportsItemOrder):
        return take_first_eligible(predictor.get_item_order(), queries.codes[USER], count, eligible)
    items = as_codes(np.flatnonzero(eligible.allowed))

    def search_batch(batch: slice) -> TopK:
        batch_queries = queries.take(batch)
        rows = np.arange(len(batch_queries))
        if isinstance(predictor, SupportsScoreAll):
            scores = predictor.score_items(batch_queries)[:, items]
        else:
            pairs = batch_queries.take(rows.repeat(len(items)), np.tile(items, len(rows)))
            scores = predictor.estimate(pairs).get_main()[1].reshape(len(rows), len(items))
        heaps = create_heaps(len(rows), count)
        push_scores(as_floats(scores), items, rows, batch_queries.codes[USER], eligible, heaps)
        return TopK.from_heaps(heaps)

    batches = split_range(len(queries), 1 + 8 * TILE_SIZE // len(eligible.allowed))
    return TopK.concatenate(parallel_map(search_batch, batches)).items


def order_items(scores: Floats) -> Codes:
    """Return the item codes by decreasing score, and among equal scores by code."""
    return as_codes(np.argsort(-scores, kind="stable"))


def take_first_eligible(order: Codes, users: Codes, count: int, eligible: Eligibility) -> Codes:
    """Return the first `count` eligible items of `order` for each of `users`, padded with `UNKNOWN`."""
    if len(users) * count > np.count_nonzero(eligible.allowed):  # together they would skip more than all items
        order = order[eligible.allowed.take(order)]
    lists = np.zeros((len(users), count), np.int32)
    take_eligible(order, users, eligible.arrays, lists)
    return lists


def get_workspace(column_count: int) -> Workspace:
    """Return this thread's workspace, which would take longer to allocate than one user's row takes to compute."""
    workspaces: dict[int, Workspace] = vars(_thread_state)  # type: ignore[assignment]
    if column_count not in workspaces:
        if len(workspaces) >= _MAX_CACHED_WORKSPACES:
            workspaces.clear()
        workspaces[column_count] = allocate_workspace(column_count)
    return workspaces[column_count]


def find_top_products(left: Sparse, users: Codes, right: Sparse, count: int, eligible: Eligibility) -> TopK:
    """Return the `count` largest eligible entries in each row of `left @ right`. Row i belongs to `users[i]`."""

    def search_batch(batch: slice) -> TopK:
        lists, heap = TopK.allocate(batch.stop - batch.start, count), np.empty(count, np.int64)
        workspace = get_workspace(right.column_count)
        find_top_entries(left.arrays, batch.start, users[batch], right.arrays, eligible.arrays, workspace, heap, *lists)
        return lists

    return TopK.concatenate(map_batches(search_batch, len(users), _ROWS_PER_BATCH))


def build_user_queries(users: Codes, mode_count: int) -> Queries:
    """Return a query for each of `users`, with no time and no context."""
    return Queries(codes=(users, *[np.full_like(users, UNKNOWN)] * (mode_count - 1)))
