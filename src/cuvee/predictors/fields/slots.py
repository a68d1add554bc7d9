"""The assignment of field values and feature columns to the parameter slots of the factorization machine."""

from dataclasses import replace
from typing import Self

import numpy as np

from cuvee.arrays import Codes, Longs, as_codes, as_floats, as_longs
from cuvee.data.dataset import UNKNOWN, Dataset, Features, Mode, Queries
from cuvee.kernels.factorization_machine import Design
from cuvee.predictors.fields.inputs import find_fields, gather_features, has_codes
from cuvee.storage.invariants import are_indices_in_range
from cuvee.stored import require, stored

_MAX_SMALL_ROW_COUNT = 200_000
"""With more rows, a value that occurs once is pooled, and a numeric field's bins need no features to smooth them."""


@stored("cuvee.field_slots")
class FieldSlots:
    """The slots of one field. Unknown and rare values share the slot of `UNKNOWN`."""

    mode: int
    code_slots: Codes
    """The slot of each code. If the field has features only, there is one slot for all codes."""
    features: Features | None
    first_feature_slot: int

    def get_slots(self, codes: Codes) -> Codes:
        return self.code_slots.take(codes, mode="clip")

    @property
    def feature_count(self) -> int:
        return self.features.matrix.column_count if self.features else 0


@stored("cuvee.slot_layout")
class SlotLayout:
    """The slots of all fields. Slot 0 is the intercept."""

    fields: tuple[FieldSlots, ...]
    slot_count: int

    @classmethod
    def fit(cls, data: Dataset, max_values: int) -> Self:
        """Give a slot to each feature column and to at most `max_values` of the most frequent values."""
        is_small = len(data) <= _MAX_SMALL_ROW_COUNT
        modes = find_fields(data)
        counts = {mode: data.counts[mode] if has_codes(data.modes[mode]) else np.zeros(1, np.int64) for mode in modes}
        min_count = max(1 if is_small else 2, _find_min_count(np.concatenate(list(counts.values())), max_values))
        fields, slot_count = [], 1
        for mode in modes:
            has_slot = counts[mode] >= min_count
            has_slot[UNKNOWN] = False
            code_slots = as_codes(slot_count + has_slot * has_slot.cumsum())
            slot_count += 1 + int(has_slot.sum())
            features = data.modes[mode].features if is_small or not data.modes[mode].is_binned else None
            fields.append(
                FieldSlots(mode=mode, code_slots=code_slots, features=features, first_feature_slot=slot_count)
            )
            slot_count += fields[-1].feature_count
        return cls(fields=tuple(fields), slot_count=slot_count)

    def build_design(self, queries: Queries) -> Design:
        """Return the slots of each query."""
        id_slots = as_codes(np.array([field.get_slots(queries.codes[field.mode]) for field in self.fields]).T)
        blocks = [gather_features(field.features, queries, field.mode) for field in self.fields if field.features]
        if not blocks:
            return Design(id_slots, np.zeros(len(queries) + 1, np.int64), as_codes([]), as_codes([]), as_floats([]))
        from scipy.sparse import hstack

        matrix = hstack(blocks, format="csr")
        column_counts = [field.feature_count for field in self.fields]
        field_indices = as_codes(np.repeat(np.arange(len(self.fields)), column_counts))[matrix.indices]
        slot_offsets = [field.first_feature_slot for field in self.fields] - np.cumsum([0, *column_counts[:-1]])
        slots = as_codes(matrix.indices + slot_offsets[field_indices])
        return Design(id_slots, as_longs(matrix.indptr), slots, field_indices, as_floats(matrix.data))

    def count_rows(self, data: Dataset) -> Longs:
        """Return the number of rows of `data` in which each slot occurs."""
        row_counts = np.zeros(self.slot_count, np.int64)
        for field in self.fields:
            code_counts = np.bincount(data.codes[field.mode], minlength=data.sizes[field.mode])
            np.add.at(row_counts, field.get_slots(np.arange(len(code_counts), dtype=np.int32)), code_counts)
            if field.features:
                matrix = field.features.matrix
                entry_counts = code_counts.repeat(np.diff(matrix.indptr))
                row_counts[field.first_feature_slot :][: field.feature_count] = np.bincount(
                    matrix.indices, entry_counts, field.feature_count
                )
        return row_counts

    def replace_entities(self, mode_index: int, mode: Mode) -> Self:
        """Return the layout in which each known code of `mode` has a new slot, after all existing ones."""

        def replace_field(field: FieldSlots) -> FieldSlots:
            code_slots = as_codes(np.append(field.code_slots[UNKNOWN], self.slot_count + np.arange(mode.size - 1)))
            return replace(field, code_slots=code_slots, features=mode.features if field.features else None)

        fields = tuple(replace_field(field) if field.mode == mode_index else field for field in self.fields)
        return replace(self, fields=fields, slot_count=self.slot_count + mode.size - 1)

    def check(self) -> None:
        require(self.fields, "SlotLayout must have a field")
        for field in self.fields:
            slots = field.code_slots
            is_valid = slots.ndim == 1 and len(slots) > 0 and are_indices_in_range(slots, self.slot_count)
            require(is_valid, "FieldSlots.code_slots must index the slots")
            is_valid = 0 <= field.first_feature_slot <= self.slot_count - field.feature_count
            require(is_valid, "FieldSlots must have a slot for each feature")


def _find_min_count(counts: Longs, max_values: int) -> int:
    """Return the lowest threshold that at most `max_values` of `counts` reach."""
    return 0 if len(counts) <= max_values else int(np.partition(counts, -max_values - 1)[-max_values - 1]) + 1
