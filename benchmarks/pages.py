"""Generated web pages, for related classification tasks and for ranking."""

import numpy as np
import polars as pl

from benchmarks.definitions import Data

_WORDS_PER_PAGE, _TEST_PAGES_PER_TASK = 30, 500
_TASK_KIND_COUNT, _TASK_RANK = 9, 12
_MATCH_DIM, _FEATURE_COUNT = 6, 20


def generate_labeled_pages(row_count: int, task_count: int, vocabulary_size: int) -> Data:
    """Return pages that each have 30 words and a label for one task. Task sizes follow a power law.

    A task has a kind and a market, which are in the `users` table. Its word weights are the sum of a low-rank term,
    from its kind, its market and its own ID, and of independent noise. Every task has 500 test pages.
    """
    rng, tasks = np.random.default_rng(0), np.arange(task_count)
    markets, kinds = np.divmod(tasks, _TASK_KIND_COUNT)
    task_vectors = sum(rng.normal(size=(codes.max() + 1, _TASK_RANK))[codes] for codes in (kinds, markets, tasks))
    weights = rng.normal(size=(vocabulary_size, _TASK_RANK)) @ task_vectors.T / 6
    weights += 0.3 * rng.normal(size=(vocabulary_size, task_count))
    biases, sizes = rng.normal(-0.5, 0.5, task_count), (1.0 + rng.permutation(task_count)) ** -2

    def generate_table(task: np.ndarray) -> pl.DataFrame:
        words = (vocabulary_size * rng.random((len(task), _WORDS_PER_PAGE), np.float32) ** 3).astype(np.int32)
        log_odds = biases[task] + 2.5 * sum(weights[column, task] for column in words.T) / _WORDS_PER_PAGE**0.5
        label = rng.random(len(task)) * (1 + np.exp(-log_odds)) < 1
        return pl.DataFrame({"task": task, "words": pl.Series(words).arr.to_list(), "label": label.astype(np.int8)})

    task_table = pl.DataFrame(
        {"task": tasks, "kind": [f"kind{kind}" for kind in kinds], "market": [f"market{market}" for market in markets]}
    )
    train = generate_table(rng.choice(task_count, row_count, p=sizes / sizes.sum()))
    test = generate_table(tasks.repeat(_TEST_PAGES_PER_TASK))
    return Data(train, test, task_table, pl.DataFrame({"word": np.arange(vocabulary_size)}))


def generate_search_results(row_count: int, query_count: int, page_count: int) -> Data:
    """Return relevance grades from 0 to 4. No test query or page is in the training rows.

    A grade depends on the page's quality and on the inner product of the latent vectors of the query and the page.
    The features of each are a noisy linear function of its latent vector, whose first entry is the quality.
    """
    rng = np.random.default_rng(0)

    def generate_entities(name: str, count: int) -> tuple[np.ndarray, pl.DataFrame]:
        latents = rng.normal(size=(2 * count, 1 + _MATCH_DIM))
        features = latents @ rng.normal(size=(1 + _MATCH_DIM, _FEATURE_COUNT))
        features += 1.5 * rng.normal(size=features.shape)
        return latents, pl.DataFrame({name: np.arange(2 * count), "features": features})

    query_latents, query_table = generate_entities("query", query_count)
    page_latents, page_table = generate_entities("page", page_count)

    def generate_table(half: int, size: int) -> pl.DataFrame:
        query = half * query_count + np.arange(size) // (row_count // query_count) % query_count
        page = half * page_count + rng.integers(page_count, size=size)
        match = np.vecdot(query_latents[query, 1:], page_latents[page, 1:]) / _MATCH_DIM**0.5
        grade = np.rint(0.7 + match + 0.5 * page_latents[page, 0] + 0.4 * rng.normal(size=size)).clip(0, 4)
        return pl.DataFrame({"query": query, "page": page, "relevance": grade})

    return Data(generate_table(0, row_count), generate_table(1, row_count // 4), query_table, page_table)


SETS = {"pages": generate_labeled_pages, "searches": generate_search_results}
