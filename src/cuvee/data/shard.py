"""One partition's rows while a cluster fits on them. User codes are local to the partition."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from cuvee.arrays import Floats
from cuvee.data.dataset import ITEM, Dataset, Selection
from cuvee.utils.collectives import Communicator

_MAX_TARGET_SAMPLE = 1_000_000
_EXTREME_LEVEL_COUNT = 32


def get_dataset_fields(data: Dataset) -> dict[str, Any]:
    """Return the fields of `data` that `Dataset` declares, by name."""
    return {field.name: getattr(data, field.name) for field in fields(Dataset)}


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard(Dataset):
    """A Dataset with a communicator and the statistics of all partitions. `synchronize_shard` creates it."""

    shard_communicator: Communicator
    global_target_sample: Floats

    @property
    def communicator(self) -> Communicator:
        return self.shard_communicator

    @property
    def total_row_count(self) -> int:
        return int(self.counts[ITEM].sum())

    @property
    def target_sample(self) -> Floats:
        return self.global_target_sample

    def select_training_rows(self, rows: Selection) -> Shard:
        return synchronize_shard(self.take(rows), self.communicator)


def detach_shard(data: Dataset) -> Dataset:
    """Return the rows and any global statistics of `data` without a communicator, so that they can be stored."""
    return Dataset(**get_dataset_fields(data))


def drop_global_statistics(data: Dataset) -> Dataset:
    """Return the rows of `data` with no reference to other partitions."""
    return replace(detach_shard(data), global_counts=None, global_mean_weight=None)


def synchronize_shard(data: Dataset, communicator: Communicator) -> Shard:
    """Return `data` with the row counts, mean weight and targets of all partitions. This is a collective operation."""
    data = drop_global_statistics(data)
    if communicator.all_any("has weights", data.weight is not None) and data.weight is None:
        data = replace(data, weight=np.ones(len(data), np.float32))
    user_counts, *other_counts = data.counts
    counts = user_counts, *(communicator.all_reduce_sum("entity counts", local) for local in other_counts)
    local_weight = len(data) if data.weight is None else data.weight.sum(dtype=np.float64)
    mean_weight = communicator.all_reduce_sum("total weight", local_weight) / max(counts[ITEM].sum(), 1)

    # A sample alone could miss a rare level or an end of the range.
    levels = np.unique(data.target)
    local_extremes = np.concatenate([levels[:_EXTREME_LEVEL_COUNT], levels[-_EXTREME_LEVEL_COUNT:]])
    extremes = np.unique(communicator.all_concatenate("extreme targets", local_extremes))
    sample = communicator.all_sample("target sample", data.target, _MAX_TARGET_SAMPLE)

    return Shard(
        **get_dataset_fields(data) | {"global_counts": counts, "global_mean_weight": float(mean_weight)},
        shard_communicator=communicator,
        global_target_sample=np.concatenate([sample, np.setdiff1d(extremes, sample)]),
    )
