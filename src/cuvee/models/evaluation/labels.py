"""Precision and log loss of label predictions, at a cost that follows the candidates."""

from typing import Any

import numpy as np

from cuvee.arrays import Doubles, Floats, as_codes
from cuvee.data.dataset import Features
from cuvee.models.task_ensemble import TaskEnsemble
from cuvee.predictors.multilabel.candidates import CandidateSource, build_pair_queries, list_pairs, rank_within_rows
from cuvee.predictors.multilabel.label_matrix import NO_SET, LabelMatrix, build_indicator
from cuvee.utils.parallel import parallel_map

_MIN_PROBABILITY = 1e-6
_SAMPLES_PER_DOCUMENT = 16


def evaluate_labels(
    ensemble: TaskEnsemble, source: CandidateSource, features: Features, labels: LabelMatrix, fallback: Floats
) -> list[dict[str, Any]]:
    """Return precision at 1 and at `source.count`, and log loss, over the known entries, for each predictor.

    `fallback` is the blend's probability of each label where it is not a candidate. The log loss of the absent
    labels that are not candidates is estimated from a uniform sample of them.
    """

    def sum_metrics(batch: slice) -> dict[str, Doubles]:
        batch_labels, documents = labels.take(batch), features.matrix.scipy[batch.start + 1 : batch.stop + 1]
        candidates = source.find_candidates(documents)
        listed = batch_labels.present + batch_labels.exceptions
        sampled_rows = np.arange(len(batch_labels)).repeat(_SAMPLES_PER_DOCUMENT)
        sampled_labels = np.random.default_rng(batch.start).integers(source.label_count, size=len(sampled_rows))
        samples = build_indicator(sampled_rows, sampled_labels, candidates.shape)
        rows, columns = list_pairs(candidates + listed + samples)
        is_candidate = candidates[rows, columns] > 0
        is_known, is_present = batch_labels.get_entries(rows, columns)
        rows, columns = rows[is_known], columns[is_known]
        is_candidate, is_present = is_candidate[is_known], is_present[is_known]
        # Where unlisted labels are unknown, the few known ones are all ranked.
        is_ranked = is_candidate | (batch_labels.complete_sets[rows] == NO_SET)
        is_sampled = ~(is_ranked | is_present)
        remaining_count = batch_labels.count_documents()[0].sum() - np.count_nonzero(~is_sampled)
        weights = np.where(is_sampled, remaining_count / max(np.count_nonzero(is_sampled), 1), 1)

        queries = build_pair_queries(features, as_codes(rows + batch.start + 1), as_codes(columns + source.codes.start))
        predictions, sums = ensemble.list_predictions(ensemble.estimate_queries(queries)), {}
        predictions["blend"] = np.where(is_candidate, predictions["blend"], fallback[columns])
        for name, estimates in predictions.items():
            hit_ranks = rank_within_rows(rows[is_ranked], estimates[is_ranked])[is_present[is_ranked]]
            likelihoods = np.where(is_present, estimates, 1 - estimates.astype(np.float64))
            loss = -weights @ np.log(np.clip(likelihoods, _MIN_PROBABILITY, 1))
            sums[name] = np.array([np.sum(hit_ranks == 0), np.sum(hit_ranks < source.count) / source.count, loss])
        return sums

    batch_sums = parallel_map(sum_metrics, source.split_documents(len(labels)))
    document_count = len(labels.select_set(0)[0])
    denominators = np.array([document_count, document_count, labels.count_documents()[0].sum()])
    metric_names = "precision@1", f"precision@{source.count}", "log_loss"
    means = {name: np.sum([sums[name] for sums in batch_sums], axis=0) / denominators for name in batch_sums[0]}
    return [{"predictor": name, **dict(zip(metric_names, values, strict=True))} for name, values in means.items()]
