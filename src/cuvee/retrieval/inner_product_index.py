"""Exact maximum inner product search."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from cuvee.arrays import Codes, Floats, as_codes
from cuvee.protocols import Eligibility
from cuvee.retrieval.heaps import TopK, create_heaps, push_scores
from cuvee.utils.parallel import map_batches

_QUERY_BATCH_SIZE = 256
TILE_SIZE = 2**17
"""The number of scores that stay in a core's cache between being computed and being read."""


@dataclass(frozen=True)
class InnerProductIndex:
    """Items scored by ⟨query vector, vector⟩ + bias, with large norms and large biases first.

    A search stops once |query vector| |vector| + bias shows that no later item can enter the list.
    """

    items: Codes
    vectors: Floats
    bias: Floats
    max_later_norm: Floats
    max_later_bias: Floats
    """The largest values from each position on."""

    @classmethod
    def build(cls, vectors: Floats, bias: Floats) -> Self:
        norms = np.linalg.norm(vectors, axis=1) * np.float32(1.0001)  # with a margin for rounding
        # An item's position is the better of its two ranks, so that both bounds fall.
        by_norm, by_bias = np.lexsort((-bias, -norms)), np.lexsort((-norms, -bias))
        interleaved = np.column_stack([by_norm, by_bias]).ravel()
        positions = np.full(len(bias), len(interleaved))
        np.minimum.at(positions, interleaved, np.arange(len(interleaved)))
        order = as_codes(np.argsort(positions))
        bounds = (np.maximum.accumulate(values[order][::-1])[::-1] for values in (norms, bias))
        return cls(order, vectors[order], bias[order], *bounds)

    @classmethod
    def from_unit_vectors(cls, vectors: Floats) -> Self:
        """Return the index of vectors of equal norm and no bias, for which no search can stop early."""
        zeros = np.zeros(len(vectors), np.float32)
        return cls(np.arange(len(vectors), dtype=np.int32), vectors, zeros, zeros, zeros + np.inf)

    def search(self, query_vectors: Floats, users: Codes, count: int, eligible: Eligibility) -> TopK:
        """Return the best `count` eligible items for each of `query_vectors`, which belong to `users`."""

        def search_batch(batch: slice) -> TopK:
            vectors = query_vectors[batch]
            heaps, open_lists, start = create_heaps(len(vectors), count), np.arange(len(vectors)), 0
            while len(open_lists):
                tile = slice(start, start + TILE_SIZE // len(open_lists))
                scores = vectors @ self.vectors[tile].T
                if self.has_bias:
                    scores += self.bias[tile]
                thresholds = push_scores(scores, self.items[tile], open_lists, users[batch], eligible, heaps)
                if (start := tile.stop) >= len(self.items):
                    break
                query_norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
                is_open = query_norms * self.max_later_norm[start] + self.max_later_bias[start] >= thresholds
                open_lists, vectors = open_lists[is_open], vectors[is_open]
            return TopK.from_heaps(heaps)

        return TopK.concatenate(map_batches(search_batch, len(query_vectors), _QUERY_BATCH_SIZE))

    @cached_property
    def has_bias(self) -> bool:
        return bool(self.bias.any())
