"""The state of a schema, which the modules that encode tables work on."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from cuvee.arrays import Floats, Longs, Mask
from cuvee.data.dataset import ITEM, USER, Mode
from cuvee.data.encoding import Bins, Encoder
from cuvee.data.feedback import FEEDBACK_TYPES, FeedbackName
from cuvee.data.io import Source
from cuvee.data.io.conversion import TableLibrary
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.schema.column_roles import ColumnRoles
from cuvee.data.schema.contexts import Context
from cuvee.data.schema.feature_tables import FeatureTable
from cuvee.data.schema.item_table import ItemTable
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import SettingError
from cuvee.options import format_option
from cuvee.stored import require

FIRST_CONTEXT = 2
"""The index of the first context mode."""
SINGLE_ID = Vocabulary(numbers=np.zeros(1, np.int64), order=np.zeros(1, np.int64), id_type="Int64")
"""The vocabulary of a mode without a column. Its one entity has the ID 0 and the code 1."""


@dataclass(frozen=True, kw_only=True, eq=False)
class BaseSchema:
    """What was learned from the training table about its columns, IDs and formats."""

    roles: ColumnRoles
    feedback: FeedbackName
    modes: tuple[Mode, ...]
    vocabularies: tuple[Vocabulary | Bins, ...]
    """One for each mode."""
    encoders: tuple[Encoder | None, ...]
    """The encoders of the user and item feature tables."""
    context_encoders: tuple[Encoder | None, ...]
    """For each context, the encoder of its values' features."""
    parse_options: ParseOptions
    rating_bounds: Floats
    """The exclusive lower and upper bounds of later ratings."""
    summary: str
    """A description of how the training data was read."""
    negative_label: int = 0
    """The target of an impression without a click in the training table: 0 or -1."""
    keeps_duplicates: bool = False
    """Whether rows with equal codes are separate observations even if they are ratings."""
    event_names: tuple[str, ...] = ()
    is_target_event: Mask | None = None
    item_table: ItemTable | None = None
    library: TableLibrary = "polars"
    """The library of the training table."""
    merged_event_hashes: Longs = field(default_factory=lambda: np.zeros(0, np.int64))
    """The hashes of the events that a model of format 1 holds only as part of a pair's weight."""
    merged_until: float = -np.inf
    """Replaces `merged_event_hashes` once users are renumbered: known users' events up to this time are stored."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of codes in each mode, `UNKNOWN` included."""
        return tuple(vocabulary.size for vocabulary in self.vocabularies)

    @property
    def keeps_latest_duplicate(self) -> bool:
        """Whether a later row replaces an earlier one with the same codes."""
        return FEEDBACK_TYPES[self.feedback].keeps_latest_duplicate and not self.keeps_duplicates

    def get_vocabulary(self, mode: int) -> Vocabulary:
        """Return the vocabulary of `mode`. Raise SettingError if the mode is binned."""
        if not isinstance(vocabulary := self.vocabularies[mode], Vocabulary):
            raise SettingError(f"Context {self.modes[mode].name!r} is numeric, and has no IDs.")
        return vocabulary

    def get_context(self, mode: int) -> Context:
        """Return the context whose mode index is `mode`."""
        return Context(self.modes[mode], self.vocabularies[mode], self.context_encoders[mode - FIRST_CONTEXT])

    def get_encoder(self, mode: int) -> Encoder:
        """Return the encoder of the user or item features. Raise SettingError if the model has none."""
        if (encoder := self.encoders[mode]) is None:
            name = self.modes[mode].name
            raise SettingError(
                f"The model was fitted without {name} features. To use them, fit it with {format_option(f'{name}s')}."
            )
        return encoder

    def replace_mode(self, index: int, mode: Mode, vocabulary: Vocabulary | Bins) -> Self:
        """Return the schema with `mode` and `vocabulary` at the mode index `index`."""
        return replace(
            self,
            modes=(*self.modes[:index], mode, *self.modes[index + 1 :]),
            vocabularies=(*self.vocabularies[:index], vocabulary, *self.vocabularies[index + 1 :]),
        )

    def read_feature_table(self, mode: int, source: Source) -> FeatureTable:
        """Read a table that describes users or items."""
        self.check_has_ids(mode, f"{self.modes[mode].name}s")
        name, id_column = self.modes[mode].name, self.roles.modes[mode]
        return FeatureTable.read(source, name, id_column, self.get_vocabulary(mode), self.encoders[mode])

    def check_has_ids(self, mode: int, keyword: str) -> None:
        """Raise SettingError if `mode` is a placeholder, so that the option `keyword` does not apply."""
        if not self.modes[mode].has_ids:
            name = self.modes[mode].name
            raise SettingError(f"{format_option(keyword)} requires {name} IDs, got {format_option(name, False)}.")

    def check(self) -> None:
        require(self.rating_bounds.shape == (2,), "Schema.rating_bounds must have two entries")
        require(self.sizes == tuple(mode.size for mode in self.modes), "each mode must have the size of its vocabulary")
        require(len(self.modes) == len(self.roles.modes), "Schema.roles must have a column for each mode")
        has_id_vocabularies = all(isinstance(self.vocabularies[mode], Vocabulary) for mode in (USER, ITEM))
        require(has_id_vocabularies, "the user and item modes must not be binned")
        encoder_counts = len(self.encoders), len(self.context_encoders)
        require(encoder_counts == (FIRST_CONTEXT, len(self.roles.context)), "each mode must have one encoder entry")
        encoders = (*self.encoders, *self.context_encoders)
        for mode, vocabulary, encoder in zip(self.modes, self.vocabularies, encoders, strict=True):
            column_counts = (
                [column_encoder.feature_count for column_encoder in encoder.column_encoders] if encoder else []
            )
            shape = (mode.features.matrix.column_count, len(mode.features.names)) if mode.features else (0, 0)
            is_consistent = isinstance(vocabulary, Bins) or shape == (sum(column_counts), len(column_counts))
            require(is_consistent, "Mode.features must have the columns of the mode's encoder")
        is_target = self.is_target_event
        has_targets = is_target is not None and is_target.shape == (len(self.event_names),) and is_target.any()
        has_no_events = is_target is None and not (self.event_names or self.roles.event)
        require(has_targets or has_no_events, "Schema.is_target_event must select from Schema.event_names")
        require(self.merged_event_hashes.ndim == 1, "Schema.merged_event_hashes must be one-dimensional")
