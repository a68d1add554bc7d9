"""The sampling of users' items in generated data."""

from cuvee.arrays import Codes, Floats, Longs
from cuvee.kernels.jit import kernel
from cuvee.kernels.random import normal, uniform
from cuvee.kernels.simd import dot

_MAX_PROPOSALS = 24


@kernel
def sample_items(
    seed: int,
    indptr: Longs,
    user_vectors: Floats,
    item_vectors: Floats,
    proposals: Codes,
    is_distinct: bool,
    last_user: Codes,
    out: Codes,
) -> None:
    """Fill `out[indptr[user]:indptr[user + 1]]` with items by rejection sampling.

    An item drawn uniformly from `proposals` is accepted with probability Φ(⟨user vector, item vector⟩ − ½).
    `last_user` is a zeroed buffer with an entry for each item.
    """
    rank, counter = item_vectors.shape[1], 0
    for user in range(len(indptr) - 1):
        for row in range(indptr[user], indptr[user + 1]):
            item = 0
            for _ in range(_MAX_PROPOSALS):
                counter += 2
                item = proposals[int(uniform(seed, counter) * len(proposals))]
                affinity = dot(user_vectors, user * rank, item_vectors, item * rank, rank)
                if last_user[item] != user + 1 and affinity - 0.5 > normal(seed, counter + 1):
                    break
            while last_user[item] == user + 1:  # The user already has most of the likely proposals.
                counter += 2
                item = int(uniform(seed, counter) * len(item_vectors))
            last_user[item] = user + 1 if is_distinct else 0
            out[row] = item
