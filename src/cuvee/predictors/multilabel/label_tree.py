"""Linear classifiers along a tree of label clusters, searched with a beam (Prabhu et al. 2018, Parabel)."""

from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from cuvee.arrays import Codes, Floats, Longs, Mask, allocate_aligned, as_codes, as_floats, sigmoid
from cuvee.data.dataset import Dataset, Queries
from cuvee.data.encoding.kernel_approximation import compute_squared_norms
from cuvee.data.feedback import FeedbackName
from cuvee.data.sparse import Sparse, build_indptr, expand_indptr, group_rows
from cuvee.kernels.label_blocks import BLOCK_SIZE, run_dual_epoch, score_blocks
from cuvee.predictors.multilabel.candidates import CANDIDATE_COUNT, keep_largest_entries
from cuvee.predictors.multilabel.clustering import order_labels
from cuvee.predictors.multilabel.label_matrix import LabelMatrix, build_indicator, get_labeled_documents
from cuvee.predictors.multitask.features import TASK, get_query_examples
from cuvee.protocols import Estimates, check_feedback
from cuvee.stored import require, stored
from cuvee.utils.parallel import parallel_map
from cuvee.utils.validation import check_integer

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_TOP_NODES = 8 * BLOCK_SIZE
"""The top level, whose classifiers are fitted on every document, has at most this many nodes."""
_PENALTY = 0.5
_EPOCHS = 8
_MIN_WEIGHT = 0.1
"""Smaller weights are pruned. Like `_PENALTY`, this is for documents of unit length."""
_LOG_ODDS_PER_MARGIN = 4.0
_BEAM_WIDTH = 10
"""A block is fitted on the documents whose beam reaches it, which are its hard negatives, and on its positives."""


@stored("cuvee.label_trees")
class LabelTrees:
    """An ensemble of label trees. Its cost grows with the non-zeros and with the logarithm of the label count.

    Parameters
    ----------
    tree_count
        The number of trees for each label set. Each clusters the labels differently.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = ("clicks",)
    reads_label_matrix: ClassVar[bool] = True

    tree_count: int = 3

    def __post_init__(self) -> None:
        check_integer("tree_count", self.tree_count)

    def fit(self, data: Dataset, seed: int) -> FittedLabelTrees:
        """Return the trees of each label set, fitted on the documents that have known labels in it."""
        check_feedback(self, data)
        features, labels = get_labeled_documents(data, "LabelTrees")
        scale = float(compute_squared_norms(features).mean() or 1) ** -0.5
        forests = []
        for set_index in range(len(labels.set_slices)):
            documents, set_labels = labels.select_set(set_index)
            rows = features[documents] * np.float32(scale)
            # Without clusters every tree would be the same.
            tree_count = self.tree_count if set_labels.present.shape[1] > _MAX_TOP_NODES else 1
            randoms = np.random.default_rng(seed).spawn(tree_count)
            forests.append(tuple(LabelTree.fit(rows, set_labels, random) for random in randoms))
        return FittedLabelTrees(forests=tuple(forests), set_indptr=labels.set_indptr, scale=scale)


@stored("cuvee.fitted_label_trees")
class FittedLabelTrees:
    """The trees of each label set."""

    forests: tuple[tuple[LabelTree, ...], ...]
    set_indptr: Longs
    scale: float
    """The factor that gives the training documents a mean squared norm of 1."""

    def estimate(self, queries: Queries) -> Estimates:
        """Return the probabilities of each label's path and of its own classifier, averaged over the trees."""
        documents, rows = get_query_examples(queries)
        scaled, labels = self._scale_documents(documents), queries.codes[TASK]
        paths, leaves = np.zeros((2, len(queries)), np.float32)
        for trees, start, stop in zip(self.forests, self.set_indptr, self.set_indptr[1:], strict=False):
            in_set = (labels >= start) & (labels < stop)
            set_rows, set_labels = rows[in_set], as_codes(labels[in_set] - start)
            log_odds = np.array([tree.compute_log_odds(scaled, set_rows, set_labels) for tree in trees])
            paths[in_set] = np.exp(-np.logaddexp(0, -log_odds).sum(axis=1).mean(axis=0))
            leaves[in_set] = sigmoid(log_odds[:, -1].mean(axis=0))
        has_clusters = any(len(trees[0].levels) > 1 for trees in self.forests)
        return Estimates({"label tree": paths} | ({"leaf classifier": leaves} if has_clusters else {}))

    def find_top_labels(self, documents: csr_array, set_index: int, count: int) -> tuple[Codes, Codes]:
        """Return the rows and the codes of each document's labels with the highest total probability."""
        scaled, count = self._scale_documents(documents), max(count, CANDIDATE_COUNT)
        first, *others = (tree.search(scaled, count) for tree in self.forests[set_index])
        best = keep_largest_entries(sum(others, first), count)
        return expand_indptr(best.indptr), as_codes(best.indices + self.set_indptr[set_index])

    def _scale_documents(self, documents: csr_array) -> Sparse:
        return Sparse.from_scipy(documents * np.float32(self.scale))

    def check(self) -> None:
        label_counts = [{len(tree.label_order) for tree in trees} for trees in self.forests]
        require(
            self.set_indptr.ndim == 1 and label_counts == [{count} for count in np.diff(self.set_indptr)],
            "FittedLabelTrees.forests must have trees over the labels of each set",
        )


@stored("cuvee.label_tree")
class LabelTree:
    """A complete tree in which node n of a level has the children 32 n to 32 n + 31 in the next level.

    The children of one node are a block. A label's probability is the product of those of the nodes on its path.
    """

    label_order: Codes
    """The label at each node of the last level."""
    levels: tuple[Sparse, ...]
    """From the top down: a row for each block, which is its flattened matrix of weights."""

    @classmethod
    def fit(cls, features: csr_array, labels: LabelMatrix, random: np.random.Generator) -> Self:
        """Return a tree over the labels of one set."""
        document_count, label_count = labels.present.shape
        node_counts = _count_nodes(label_count)
        is_flat = len(node_counts) == 1
        label_order = as_codes(np.arange(label_count)) if is_flat else order_labels(features, labels.present, random)
        positions, rows = np.argsort(label_order), Sparse.from_scipy(features)

        def map_to_nodes(matrix: csr_array, depth: int) -> csr_array:
            documents, columns = matrix.nonzero()
            nodes = positions[columns] // BLOCK_SIZE ** (len(node_counts) - 1 - depth)
            return build_indicator(documents, nodes, (document_count, node_counts[depth]))

        levels: list[Sparse] = []
        beam = _start_beam(document_count, node_counts[0])
        assignments = _build_beam_indicator(beam[0], -(-node_counts[0] // BLOCK_SIZE))
        for depth, node_count in enumerate(node_counts):
            present, exceptions = (map_to_nodes(matrix, depth) for matrix in (labels.present, labels.exceptions))
            nodes = LabelMatrix(present, exceptions, labels.complete_sets, np.array([0, node_count]))
            levels.append(_fit_level(features, nodes, assignments.T.tocsr(), random))
            if depth + 1 < len(node_counts):
                beam = _advance_beam(rows, levels[-1], node_count, beam, _BEAM_WIDTH)
                assignments = present + exceptions + _build_beam_indicator(beam[0], node_count)
        return cls(label_order=label_order, levels=tuple(levels))

    def search(self, documents: Sparse, count: int) -> csr_array:
        """Return documents by labels: the probabilities of the `count` best labels that a beam search finds."""
        from scipy.sparse import csr_array

        node_counts = _count_nodes(len(self.label_order))
        beam = _start_beam(len(documents), node_counts[0])
        beam_widths = [max(_BEAM_WIDTH, count // 8)] * (len(self.levels) - 1) + [count]
        for level, node_count, beam_width in zip(self.levels, node_counts, beam_widths, strict=True):
            beam = _advance_beam(documents, level, node_count, beam, beam_width)
        nodes, probabilities = beam
        indptr = np.arange(len(nodes) + 1) * nodes.shape[1]
        shape = len(nodes), len(self.label_order)
        return csr_array((probabilities.ravel(), self.label_order[nodes.ravel()], indptr), shape=shape)

    def compute_log_odds(self, documents: Sparse, rows: Codes, labels: Codes) -> Floats:
        """Return levels by (row, label) pairs: the log odds of each node on the label's path, from the top down."""
        nodes = np.argsort(self.label_order)[labels]
        log_odds = np.empty((len(self.levels), len(rows)), np.float32)
        for depth, level in reversed(list(enumerate(self.levels))):
            nodes, lanes = np.divmod(nodes, BLOCK_SIZE)
            keys, key_indices = np.unique(rows.astype(np.int64) * len(level) + nodes, return_inverse=True)
            margins = _compute_margins(documents, level, *np.divmod(keys, len(level)))
            log_odds[depth] = _LOG_ODDS_PER_MARGIN * margins[key_indices, lanes]
        return log_odds

    def check(self) -> None:
        label_count = self.label_order.size
        is_permutation = label_count > 0 and np.array_equal(np.sort(self.label_order), np.arange(label_count))
        block_counts = [-(-node_count // BLOCK_SIZE) for node_count in _count_nodes(label_count)]
        require(
            is_permutation and [len(level) for level in self.levels] == block_counts,
            "LabelTree.label_order must be a permutation of the nodes of the last level",
        )


def fit_hinge_weights(rows: Sparse, signs: Floats, epochs: int, random: np.random.Generator) -> Floats:
    """Return the weights of a block of squared-hinge classifiers, with the intercepts in the last row."""
    weights, duals = allocate_aligned(rows.column_count + 1, BLOCK_SIZE), np.zeros_like(signs)
    curvatures, steps = compute_squared_norms(rows.scipy) + np.float32(1 + _PENALTY), allocate_aligned(1, BLOCK_SIZE)
    for _ in range(epochs):
        order = as_codes(random.permutation(len(rows)))
        run_dual_epoch(rows.arrays, order, signs, curvatures, _PENALTY, duals, weights, steps)
    return weights


def _count_nodes(label_count: int) -> list[int]:
    """Return the number of nodes in each level, from the top down."""
    node_counts = [label_count]
    while node_counts[0] > _MAX_TOP_NODES:
        node_counts.insert(0, -(-node_counts[0] // BLOCK_SIZE))
    return node_counts


def _fit_level(
    features: csr_array, nodes: LabelMatrix, block_documents: csr_array, random: np.random.Generator
) -> Sparse:
    """Return the pruned weights of each block, fitted on the documents in its row of `block_documents`."""
    feature_count, randoms = features.shape[1], random.spawn(block_documents.shape[0])

    def fit_block(block: int) -> tuple[Codes, Floats]:
        documents = block_documents.indices[block_documents.indptr[block] : block_documents.indptr[block + 1]]
        is_known, is_present = nodes.take(documents).get_dense_block(
            slice(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)
        )
        signs = np.zeros((len(documents), BLOCK_SIZE), np.float32)
        signs[:, : is_known.shape[1]] = np.where(is_present, 1, -1) * is_known
        rows, used_features = _drop_empty_columns(features[documents])
        weights = fit_hinge_weights(rows, signs, _EPOCHS, randoms[block])
        # A node without any known entry would otherwise have the probability 0.5.
        weights[-1, ~signs.any(axis=0)] = -1
        nonzero_indices = np.flatnonzero(np.abs(weights) > _MIN_WEIGHT)
        nonzero_features = np.append(used_features, feature_count)[nonzero_indices // BLOCK_SIZE]
        return as_codes(nonzero_features * BLOCK_SIZE + nonzero_indices % BLOCK_SIZE), weights.ravel()[nonzero_indices]

    positions, values = zip(*parallel_map(fit_block, range(block_documents.shape[0])), strict=True)
    return Sparse(
        indptr=build_indptr(np.array([len(block) for block in values])),
        indices=np.concatenate(positions),
        values=np.concatenate(values),
        column_count=(feature_count + 1) * BLOCK_SIZE,
    )


def _drop_empty_columns(matrix: csr_array) -> tuple[Sparse, Longs]:
    """Return `matrix` with only its non-empty columns, and their indices."""
    is_used: Mask = np.zeros(matrix.shape[1], np.bool_)
    is_used[matrix.indices] = True
    columns, new_indices = np.flatnonzero(is_used), np.cumsum(is_used, dtype=np.int32) - np.int32(1)
    indptr, indices = matrix.indptr.astype(np.int64), new_indices.take(matrix.indices)
    return Sparse(indptr=indptr, indices=indices, values=as_floats(matrix.data), column_count=len(columns)), columns


def _compute_margins(documents: Sparse, level: Sparse, rows: Longs, blocks: Longs) -> Floats:
    """Return the `BLOCK_SIZE` margins of each (row, block) pair."""
    require(
        level.column_count == (documents.column_count + 1) * BLOCK_SIZE,
        "LabelTree.levels must have a weight for each feature",
    )
    margins, workspace = np.empty((len(rows), BLOCK_SIZE), np.float32), allocate_aligned(level.column_count)
    indptr, pairs = group_rows(as_codes(blocks), len(level))
    score_blocks(documents.arrays, as_codes(rows), indptr, pairs, level.arrays, workspace, margins)
    return margins


def _start_beam(document_count: int, top_node_count: int) -> tuple[Longs, Floats]:
    """Return a beam that holds every block of the top level, with the probability 1."""
    blocks = np.tile(np.arange(-(-top_node_count // BLOCK_SIZE)), (document_count, 1))
    return blocks, np.ones(blocks.shape, np.float32)


def _advance_beam(
    documents: Sparse, level: Sparse, node_count: int, beam: tuple[Longs, Floats], beam_width: int
) -> tuple[Longs, Floats]:
    """Return each document's `beam_width` most probable children of the nodes in `beam`, and their probabilities."""
    blocks, parent_probabilities = beam
    shape = len(blocks), blocks.shape[1] * BLOCK_SIZE
    margins = _compute_margins(documents, level, np.arange(len(blocks)).repeat(blocks.shape[1]), blocks.ravel())
    probabilities = (sigmoid(_LOG_ODDS_PER_MARGIN * margins) * parent_probabilities.reshape(-1, 1)).reshape(shape)
    nodes = (blocks[:, :, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).reshape(shape)
    probabilities[nodes >= node_count] = -1  # the padding of the last block
    beam_width = min(beam_width, shape[1] - -node_count % BLOCK_SIZE)
    best = np.argpartition(-probabilities, beam_width - 1, axis=1)[:, :beam_width]
    return np.take_along_axis(nodes, best, axis=1), np.take_along_axis(probabilities, best, axis=1)


def _build_beam_indicator(nodes: Longs, node_count: int) -> csr_array:
    return build_indicator(np.arange(len(nodes)).repeat(nodes.shape[1]), nodes.ravel(), (len(nodes), node_count))
