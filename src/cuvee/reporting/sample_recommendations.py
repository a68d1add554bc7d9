"""Some users' lists, with their reasons. The users are not named, since a report gets passed around."""

from typing import Any

import numpy as np

from cuvee.arrays import Codes, as_codes
from cuvee.data.dataset import ITEM, UNKNOWN, USER
from cuvee.models.recommender.catalog import Catalog
from cuvee.models.recommender.explanation import find_contributing_items
from cuvee.models.recommender.ranking import Ranker
from cuvee.models.recommender.recommendation import ListOptions, build_list_queries
from cuvee.models.recommender.rules import RuleOptions, Rules
from cuvee.models.recommender.state import ModelState

_ACTIVITY_QUANTILES = {"light": 0.1, "typical": 0.5, "heavy": 0.9}
_LIST_LENGTH, _REASON_COUNT = 5, 2


def sample_lists(model: ModelState, include_seen: bool) -> list[dict[str, Any]]:
    """Return the lists of a light, a typical and a heavy user, with items named by title where they have one."""
    if not all(mode.has_ids for mode in model.data.modes[:2]):
        return []
    counts, catalog = model.data.counts[USER], Catalog.build(model.schema)
    by_activity = np.argsort(counts, kind="stable")[np.count_nonzero(counts == 0) :]
    labels = {
        int(by_activity[int(quantile * len(by_activity))]): label for label, quantile in _ACTIVITY_QUANTILES.items()
    }
    queries = build_list_queries(model, as_codes(list(labels)), ListOptions(include_seen=include_seen))
    (lists,) = Ranker(model.list_scorer, queries, _LIST_LENGTH, catalog, Rules.build(RuleOptions(), catalog)).rank_all()

    def name_items(items: Codes) -> list[Any]:
        ids, title_column = model.schema.get_vocabulary(ITEM).decode(items), model.schema.title_column
        titles = catalog.get_columns([title_column]).to_series().gather(items) if title_column else ids
        return [id_ if title is None else title for id_, title in zip(ids, titles, strict=True)]

    samples = []
    for index, (user, label) in enumerate(labels.items()):
        items = lists.items[index][lists.items[index] != UNKNOWN]
        pairs = catalog.pair_queries(queries, np.full(len(items), index), items)
        reasons, contributions = find_contributing_items(
            model.list_scorer.ensemble, pairs, _REASON_COUNT * bool(len(items))
        )
        scores = model.scorer.estimate(pairs).blended.prediction if len(items) else np.zeros(0)
        rows = []
        for name, score, codes, is_positive in zip(name_items(items), scores, reasons, contributions > 0, strict=True):
            targets = model.data.get_mean_targets(np.full_like(codes[is_positive], user), codes[is_positive])
            because = list(zip(name_items(codes[is_positive]), targets.tolist(), strict=True))
            rows.append({"item": name, "score": float(score), "because": because})
        samples.append({"label": label, "count": int(counts[user]), "rows": rows})
    return samples
