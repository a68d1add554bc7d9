"""What the solvers' warm starts share: detection of changed rows, and alignment with the previous vectors."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuvee.arrays import Codes, Floats, Longs, as_floats, as_longs, pad_columns
from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.kernels.row_sketches import COUNTER_ONES, SKETCH_WORDS, add_to_sketches
from cuvee.predictors.factorization.factors import Embedding, FeatureMap
from cuvee.stored import require

type Sketches = Longs
"""For each entity, the sum of a pseudorandom sign vector for each of its rows."""

_COUNTER_OFFSET = 2**14
_KEY_MULTIPLIER = 0x2545F4914F6CDD1D


def compute_sketches(data: Dataset) -> tuple[Sketches, ...]:
    """Return the sketches of each mode. They do not depend on user codes, which change when users are deleted."""
    row_keys = data.codes[ITEM].astype(np.int64)
    for column in (data.target, data.weight, data.time):
        if column is not None:
            row_keys *= _KEY_MULTIPLIER
            row_keys += column.view(f"i{column.itemsize}")
    sketches = tuple(np.zeros((size, SKETCH_WORDS), np.int64) for size in data.sizes)
    for codes, mode_sketches in zip(data.codes, sketches, strict=True):
        add_to_sketches(codes, as_longs(row_keys), mode_sketches)
    return sketches


def select_sketches(sketches: tuple[Sketches, ...] | None, mode: int, codes: Codes) -> tuple[Sketches, ...] | None:
    """Return `sketches` with only the entities `codes` in `mode`."""
    return sketches and (*sketches[:mode], sketches[mode][codes], *sketches[mode + 1 :])


def check_sketches(sketches: tuple[Sketches, ...] | None, sizes: tuple[int, ...]) -> None:
    """Raise ModelFileError unless `sketches` is None or has a row for each entity."""
    expected_shapes = [(size, SKETCH_WORDS) for size in sizes]
    require(
        sketches is None or [array.shape for array in sketches] == expected_shapes, "the sketches and the mode sizes"
    )


def estimate_changed_fractions(
    previous_sketches: tuple[Sketches, ...] | None, sketches: tuple[Sketches, ...], data: Dataset
) -> list[Floats]:
    """Return, for each mode, the fraction of each entity's rows that were added, removed or replaced.

    The mean squared difference of two sketches is an unbiased estimate of the number of distinct rows that differ. The
    fraction is at most 1, and is 1 for an entity without rows and if there are no `previous_sketches`.
    """
    if previous_sketches is None:
        return [np.ones(size, np.float32) for size in data.sizes]
    fractions = []
    for mode, (previous, current, counts) in enumerate(zip(previous_sketches, sketches, data.counts, strict=True)):
        all_reduce_sum = data.get_row_communicator(mode).all_reduce_sum
        previous = all_reduce_sum("previous sketches", pad_rows(previous, len(current)))
        current = all_reduce_sum("sketches", current)
        # The offset makes every counter positive, so that none borrows from the next.
        counters = (current - previous + _COUNTER_OFFSET * COUNTER_ONES).view(np.int16)
        changed_counts = np.square(counters - np.float32(_COUNTER_OFFSET)).mean(axis=1)
        is_comparable = (counts > 0) & (previous.any(axis=1) | (changed_counts == 0))
        fractions.append(as_floats(np.where(is_comparable, np.minimum(changed_counts / np.maximum(counts, 1), 1), 1)))
    return fractions


def compute_total_fraction(changed_fractions: list[Floats], data: Dataset) -> float:
    """Return the fraction of all rows that changed, given the result of `estimate_changed_fractions`."""
    local_fraction = np.average(changed_fractions[USER], weights=data.counts[USER])
    return data.communicator.all_reduce_mean("changed fraction", local_fraction, len(data))


def pad_rows[Array: NDArray[Any]](array: Array, row_count: int, value: float = 0) -> Array:
    """Return `array`, extended to `row_count` rows with `value`."""
    padding = [(0, row_count - len(array))] + [(0, 0)] * (array.ndim - 1)
    return np.pad(array, padding, constant_values=value)  # type: ignore[return-value]


def compute_rotation(vectors: Floats, previous_vectors: Floats, active_dim: int) -> Floats:
    """Return the orthogonal Q that maximizes the mean cosine between `vectors @ Q` and `previous_vectors`.

    This is the orthogonal Procrustes problem on the normalized rows that both have. Q is the identity beyond the first
    `active_dim` columns, so padding stays zero.
    """
    current, previous = (rows[: len(previous_vectors), :active_dim] for rows in (vectors, previous_vectors))
    norm_products = np.linalg.norm(current, axis=1) * np.linalg.norm(previous, axis=1)
    left, _, right = np.linalg.svd((current / (norm_products[:, None] + np.float32(1e-20))).T @ previous)
    rotation = np.eye(vectors.shape[1], dtype=np.float32)
    rotation[:active_dim, :active_dim] = left @ right
    return rotation


def rotate_embedding(embedding: Embedding, rotation: Floats) -> Embedding:
    """Return `embedding` with its vectors, and those that its feature map gives, multiplied by `rotation`."""

    def rotate_parameters(parameters: Floats) -> Floats:
        return np.concatenate([parameters[..., :1], parameters[..., 1:] @ rotation], axis=-1)

    feature_map = embedding.feature_map
    if feature_map:
        matrix, offset = rotate_parameters(feature_map.matrix), rotate_parameters(feature_map.offset)
        feature_map = FeatureMap(matrix=matrix, offset=offset)
    return replace(embedding, vectors=pad_columns(embedding.vectors @ rotation), feature_map=feature_map)
