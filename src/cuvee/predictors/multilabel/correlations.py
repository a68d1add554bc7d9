"""The correlations between the predicted probabilities of labels."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from cuvee.arrays import as_codes, as_floats
from cuvee.data.sparse import build_indptr
from cuvee.predictors.multilabel.decoders import LabelScores
from cuvee.utils.parallel import parallel_map, split_range

_LABELS_PER_BATCH = 128


def find_correlated_labels(
    scores_by_set: Sequence[LabelScores], label_counts: Sequence[int], document_count: int, count: int
) -> list[LabelScores]:
    """Return, for each set, its `count` labels that are most correlated with each label of any set.

    A pair that is not in `scores_by_set` has the probability 0. In the result, a row is a label's index among all
    sets, and a score is a correlation. No label is paired with itself.
    """
    from scipy.sparse import csr_array, vstack

    blocks = [
        csr_array((probabilities.astype(np.float64), (labels, rows)), shape=(label_count, document_count))
        for (rows, labels, probabilities), label_count in zip(scores_by_set, label_counts, strict=True)
    ]
    profiles, set_indptr = vstack(blocks, "csr"), build_indptr(np.array(label_counts))
    means = profiles.sum(axis=1) / document_count
    norms = np.sqrt(np.maximum(profiles.power(2).sum(axis=1) - document_count * means**2, 0)) + 1e-6

    def correlate_batch(batch: slice) -> list[LabelScores]:
        products = (profiles @ profiles[batch].toarray().T).T - document_count * np.outer(means[batch], means)
        correlations = products / np.outer(norms[batch], norms)
        np.fill_diagonal(correlations[:, batch], -np.inf)
        results = []
        for start, stop in pairwise(set_indptr):
            in_set, kept_count = correlations[:, start:stop], min(count, stop - start)
            best = np.sort(np.argpartition(-in_set, kept_count - 1, axis=1)[:, :kept_count])
            rows, values = np.arange(batch.start, batch.stop).repeat(kept_count), np.take_along_axis(in_set, best, 1)
            pairs = LabelScores(as_codes(rows), as_codes(best.ravel()), as_floats(values.ravel()))
            results.append(pairs.take(np.isfinite(pairs.probabilities)))
        return results

    batches = parallel_map(correlate_batch, split_range(len(means), _LABELS_PER_BATCH))
    return [LabelScores.concatenate(set_batches) for set_batches in zip(*batches, strict=True)]
