"""Features from categories, lists and text."""

from typing import TYPE_CHECKING, Literal

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Floats, Longs, as_codes, as_floats, as_longs
from cuvee.data.parsing.numbers import is_string_column
from cuvee.data.sparse import expand_indptr
from cuvee.data.vocabulary import Vocabulary
from cuvee.stored import require, stored

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type TokenKind = Literal["categorical", "list", "text"]

BRACKETED_PATTERN = r"(?s)^\s*(\[.*\]|\{.*\})\s*$"
_WORD_PATTERN = r"\p{Han}|[\w&&\P{Han}]+"
_MAX_TOKEN_COUNTS = {"categorical": 1_000_000, "list": 1_000_000, "text": 50_000}
_MIN_COVERAGE = 0.02
"""If a lower fraction of the rows share their category with another row, the column holds names or URLs."""


def is_nested(column: pl.Series) -> bool:
    """Return whether each cell of `column` is a list or an array."""
    return column.dtype in (pl.List, pl.Array)


def as_lists(column: pl.Series, separator: str) -> pl.Series:
    """Return `column` as lists, parsing strings such as `a|b` or `['a', 'b']`. Each character of `separator` splits."""
    if is_nested(column):
        return column.arr.to_list() if column.dtype == pl.Array else column
    text = pl.first().cast(pl.String)
    literals = text.str.extract_all(r"""'[^']*'|"[^"]*"|[^\s,\[\]{}'"][^,\[\]{}]*""")
    unquoted = literals.list.eval(pl.element().str.replace(r"""(?s)^['"](.*)['"]$""", "$1"))
    delimited = text.str.replace_many(list(separator[1:]), [separator[0]]) if separator[1:] else text
    lists = pl.when(text.str.contains(BRACKETED_PATTERN)).then(unquoted).otherwise(delimited.str.split(separator[:1]))
    return column.to_frame().select(lists.alias(column.name)).to_series()


def flatten_lists(lists: pl.Series) -> tuple[pl.Series, Longs]:
    """Return the concatenated elements of `lists`, and the offset of each list followed by the element count."""
    indptr = as_longs(np.append(0, np.cumsum(lists.list.len().fill_null(0).to_numpy(), dtype=np.int64)))
    return lists.explode(empty_as_null=False, keep_nulls=False), indptr


def fold_case(values: pl.Series) -> pl.Series:
    """Return `values` in lower case if they are strings."""
    return values.cast(pl.String).str.to_lowercase() if is_string_column(values) else values


@stored("cuvee.token_encoder")
class Tokens:
    """A feature for each category, list element or word that occurs in two or more rows. Each row has norm 1.

    Words are weighted by TF-IDF: `(1 + log(count)) * (1 + log((1 + row_count) / (1 + document_frequency)))`.
    """

    column: str
    kind: TokenKind
    separator: str
    vocabulary: Vocabulary
    weights: Floats

    @staticmethod
    def fit(column: pl.Series, kind: TokenKind, separator: str) -> Tokens | None:
        """Return an encoder of `column`, or None if no token distinguishes between rows."""
        tokens, indptr = _tokenize_column(column, kind, separator)
        all_tokens, codes = Vocabulary().extend_and_encode(tokens)
        counts = _count_tokens(codes, indptr, all_tokens.size)
        frequencies = np.bincount(counts.indices, minlength=counts.shape[1])
        informative = np.flatnonzero((frequencies > 1) & (frequencies < len(column)))
        by_frequency = informative[np.argsort(-frequencies[informative], kind="stable")]
        selected = np.sort(by_frequency[: _MAX_TOKEN_COUNTS[kind]])
        if frequencies[selected].sum() <= (_MIN_COVERAGE * counts.nnz if kind == "categorical" else 0):
            return None
        vocabulary, selected_codes = Vocabulary().extend_and_encode(all_tokens.decode(as_codes(selected + 1)))
        weights = np.ones(len(selected), np.float32)
        if kind == "text":
            weights[selected_codes - 1] += np.log((1 + len(column)) / (1 + frequencies[selected]))
        return Tokens(column=column.name, kind=kind, separator=separator, vocabulary=vocabulary, weights=weights)

    @property
    def feature_count(self) -> int:
        """The number of feature columns."""
        return len(self.weights)

    def encode(self, column: pl.Series) -> csr_array:
        """Return a row of features for each cell of `column`."""
        tokens, indptr = _tokenize_column(column, self.kind, self.separator)
        matrix = _count_tokens(self.vocabulary.encode(tokens), indptr, self.vocabulary.size)
        lengths = np.diff(matrix.indptr)
        if self.kind == "text":
            entries = (1 + np.log(matrix.data)) * self.weights[matrix.indices]
            squared_norms = np.bincount(expand_indptr(matrix.indptr), entries**2, len(lengths))
            matrix.data = as_floats(entries / np.repeat(np.sqrt(squared_norms), lengths))
        else:
            matrix.data = np.repeat(as_floats(np.maximum(lengths, 1) ** -0.5), lengths)
        return matrix

    def check(self) -> None:
        require(self.weights.shape == (self.vocabulary.size - 1,), "Tokens.weights must have one entry for each token")


def _tokenize_column(column: pl.Series, kind: TokenKind, separator: str) -> tuple[pl.Series, Longs]:
    if kind == "text":
        if is_nested(column):
            column = as_lists(column, "").cast(pl.List(pl.String)).list.join(" ")
        text = column.cast(pl.String).str.normalize("NFKC").str.to_lowercase()
        return flatten_lists(text.str.extract_all(_WORD_PATTERN))
    if kind == "list" or is_nested(column):
        elements, indptr = flatten_lists(as_lists(column, separator))
        return fold_case(elements), indptr
    return fold_case(column), np.arange(len(column) + 1)


def _count_tokens(codes: Codes, indptr: Longs, vocabulary_size: int) -> csr_array:
    """Return the count of each known token in each row."""
    from scipy.sparse import csr_array

    arrays = as_floats(codes > 0), np.maximum(codes - 1, 0), as_codes(indptr)
    matrix = csr_array(arrays, shape=(len(indptr) - 1, max(vocabulary_size - 1, 1)))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix
