"""Generated documents with many labels, most of which are rare."""

import numpy as np
import polars as pl

from benchmarks.definitions import Data

_LABELS_PER_TOPIC, _LABEL_DRAWS, _OFF_TOPIC_PROBABILITY = 50, 5, 0.2
_WORDS_PER_TOPIC, _WORDS_PER_LABEL = 400, 12
_LABEL_WORD_DRAWS, _TOPIC_WORD_DRAWS, _BACKGROUND_WORD_DRAWS = 15, 30, 75


def generate_documents(document_count: int, label_count: int, vocabulary_size: int) -> Data:
    """Return documents of up to 120 words and 5 labels, and a test table a twentieth as large.

    Labels are grouped in topics, and a document draws most of its labels from one topic, with skewed frequencies.
    Its words come from its labels, from its topic, and from a Zipf distribution over the vocabulary. A label's words
    are among its topic's, so related labels are hard to tell apart.
    """
    random = np.random.default_rng(0)
    topic_count = label_count // _LABELS_PER_TOPIC
    topic_words = random.integers(vocabulary_size, size=(topic_count, _WORDS_PER_TOPIC))
    word_choices = random.integers(_WORDS_PER_TOPIC, size=(label_count, _WORDS_PER_LABEL))
    label_words = topic_words[np.arange(label_count)[:, None] % topic_count, word_choices]

    def draw_skewed(limit: int, *shape: int) -> np.ndarray:
        return (limit * random.random(shape) ** 2).astype(np.int64)

    def draw_columns(matrix: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
        return matrix[rows, random.integers(matrix.shape[1], size=(len(rows), count))]

    def format_lists(prefix: str, codes: np.ndarray) -> pl.Series:
        lists = pl.Series(codes.astype(np.int32)).arr.to_list().list.unique(maintain_order=True)
        return lists.list.eval(prefix + pl.element().cast(pl.String))

    def generate_table(row_count: int) -> pl.DataFrame:
        topics, shape = draw_skewed(topic_count, row_count, 1), (row_count, _LABEL_DRAWS)
        label_topics = np.where(random.random(shape) < _OFF_TOPIC_PROBABILITY, draw_skewed(topic_count, *shape), topics)
        labels = label_topics + topic_count * draw_skewed(_LABELS_PER_TOPIC, *shape)
        word_sources = draw_columns(labels, np.arange(row_count)[:, None], _LABEL_WORD_DRAWS)
        words = [
            draw_columns(label_words, word_sources, _LABEL_WORD_DRAWS),
            draw_columns(topic_words, topics, _TOPIC_WORD_DRAWS),
            (vocabulary_size ** random.random((row_count, _BACKGROUND_WORD_DRAWS))).astype(np.int64),
        ]
        return pl.DataFrame({"words": format_lists("w", np.hstack(words)), "tags": format_lists("t", labels)})

    return Data(generate_table(document_count), generate_table(document_count // 20))


SETS = {"documents": generate_documents}
