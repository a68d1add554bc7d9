"""An order of the labels in which each aligned run of 32, 32², ... labels is a cluster of similar ones."""

from typing import TYPE_CHECKING

import numpy as np

from cuvee.arrays import Codes, Floats, Longs, as_codes
from cuvee.kernels.label_blocks import BLOCK_SIZE
from cuvee.utils.parallel import split_range

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_EMBEDDING_DIM = 512
_MAX_ITERATIONS = 8
_LABELS_PER_BATCH = 4096


def order_labels(features: csr_array, present: csr_array, random: np.random.Generator) -> Codes:
    """Return a permutation of the columns of `present`, from recursive balanced spherical 2-means."""
    embeddings = _embed_labels(features, present, random)

    def order_cluster(labels: Longs) -> list[Longs]:
        if len(labels) <= BLOCK_SIZE:
            return [labels]
        subtree_size = BLOCK_SIZE
        while subtree_size * BLOCK_SIZE < len(labels):
            subtree_size *= BLOCK_SIZE
        left_size = -(-len(labels) // subtree_size) // 2 * subtree_size
        labels = labels[_bisect_cluster(embeddings[labels], left_size, random)]
        return order_cluster(labels[:left_size]) + order_cluster(labels[left_size:])

    return as_codes(np.concatenate(order_cluster(np.arange(present.shape[1]))))


def _embed_labels(features: csr_array, present: csr_array, random: np.random.Generator) -> Floats:
    """Return the unit-length sum of each label's documents, with the features hashed to a fixed dimension."""
    from scipy.sparse import csr_array

    buckets = as_codes(random.permutation(features.shape[1]) % _EMBEDDING_DIM)
    signs = random.choice(np.array([-1, 1], np.float32), features.shape[1])
    hashed = csr_array(
        (features.data * signs[features.indices], buckets[features.indices], features.indptr),
        shape=(features.shape[0], _EMBEDDING_DIM),
    )
    by_label = present.T.tocsr()
    batches = split_range(by_label.shape[0], _LABELS_PER_BATCH)
    embeddings: Floats = np.concatenate([(by_label[batch] @ hashed).toarray() for batch in batches])
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True) + 1e-12
    return embeddings


def _bisect_cluster(embeddings: Floats, left_size: int, random: np.random.Generator) -> Longs:
    """Return an order of the rows in which the first `left_size` are one cluster, and the others another."""
    centroids = embeddings[random.choice(len(embeddings), 2, replace=False)]
    for _ in range(_MAX_ITERATIONS):
        order = np.argsort(embeddings @ (centroids[1] - centroids[0]), kind="stable")
        membership = np.zeros((2, len(order)), np.float32)
        membership[0, order[:left_size]] = membership[1, order[left_size:]] = 1
        centroids = membership @ embeddings
        centroids /= np.linalg.norm(centroids, axis=1, keepdims=True) + 1e-12
    return order
