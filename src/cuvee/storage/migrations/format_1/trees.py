"""The conversion of format 1's boosted trees from linked nodes to sequences of splits."""

import numpy as np

from cuvee.arrays import as_codes, as_floats, as_longs
from cuvee.storage.invariants import are_indices_in_range, are_parallel_vectors, is_valid_indptr
from cuvee.storage.migrations.upgrade import Fields, ObjectBuilder
from cuvee.stored import require


def convert_boosted_trees(values: Fields, build_object: ObjectBuilder) -> Fields:
    """Return the fields of a FittedBoosting. In format 1, a node follows its parent, and a leaf has the column −1."""
    columns, numbers, children = values["columns"], values["numbers"], values["children"]
    node_indptr = np.append(values["roots"], len(columns))
    require(
        are_parallel_vectors(columns, numbers) and children.shape == (len(columns), 2),
        "each node must have two children",
    )
    require(
        is_valid_indptr(node_indptr, len(columns)) and are_indices_in_range(children, len(columns)),
        "the roots and children must index the nodes",
    )
    is_split = columns >= 0
    indptr = np.append(0, is_split.cumsum())[node_indptr]
    node_trees = np.arange(len(indptr) - 1).repeat(np.diff(node_indptr))

    node_leaves = np.zeros(len(columns), np.int64)
    for split, node in enumerate(np.flatnonzero(is_split)):
        node_leaves[children[node]] = node_leaves[node], split - indptr[node_trees[node]] + 1
    leaf_indices = (indptr[node_trees] + node_trees + node_leaves)[~is_split]
    require(np.array_equal(np.sort(leaf_indices), np.arange(len(leaf_indices))), "the nodes must form binary trees")

    # Rounding down keeps the result of every comparison with a float32 feature.
    thresholds = as_floats(numbers[is_split])
    thresholds = np.where(thresholds > numbers[is_split], np.nextafter(thresholds, np.float32(-np.inf)), thresholds)
    trees = {
        "base_score": values["start"],
        "indptr": as_longs(indptr),
        "split_leaves": as_codes(node_leaves[is_split]),
        "split_columns": as_codes(columns[is_split]),
        "thresholds": thresholds,
        "leaf_values": as_floats(numbers[~is_split][np.argsort(leaf_indices)]),
        "column_gains": np.zeros(columns.max(initial=0) + 1, np.float32),
    }
    return {
        "axes": values["axes"],
        "task_offsets": values["offsets"],
        "is_binary": values["binary"],
        "trees": build_object("cuvee.tree_ensemble", trees),
    }
