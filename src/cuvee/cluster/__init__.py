"""Fitting and batch queries on a Dask cluster. docs/cluster.md describes them."""

from cuvee.cluster.connection import connect_client
from cuvee.cluster.partitioned_model import PartitionedModel, spread

__all__ = ["PartitionedModel", "connect_client", "spread"]
