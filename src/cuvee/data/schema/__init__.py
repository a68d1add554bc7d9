"""The conversion of tables with the caller's columns and IDs to datasets and queries."""

from cuvee.data.schema.column_roles import ColumnChoice, ColumnRoles
from cuvee.data.schema.inference import load
from cuvee.data.schema.observations import Observations, find_training_rows
from cuvee.data.schema.schema import Schema

__all__ = ["ColumnChoice", "ColumnRoles", "Observations", "Schema", "find_training_rows", "load"]
