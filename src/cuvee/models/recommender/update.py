"""`update`: adding and removing rows, users and items without fitting from the start."""

from dataclasses import replace
from typing import Any

import numpy as np

from cuvee.arrays import Codes, Mask, as_codes, as_longs
from cuvee.blending.out_of_fold import HeldOut
from cuvee.blending.target_transform import TargetTransform
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset
from cuvee.data.durations import parse_duration
from cuvee.data.id_arguments import read_ids
from cuvee.data.io import Source
from cuvee.data.schema import Schema
from cuvee.data.shard import detach_shard, drop_global_statistics, synchronize_shard
from cuvee.errors import DataError, SettingError
from cuvee.models.recommender.recommendation import check_has_ids
from cuvee.models.recommender.state import ModelState, build_choice_events
from cuvee.options import format_option
from cuvee.protocols import FittedPredictor, SupportsUserSelection, SupportsWarmStart, estimate_all
from cuvee.training.ensemble import Ensemble
from cuvee.utils.collectives import LOCAL_COMMUNICATOR, Communicator
from cuvee.utils.formatting import format_count
from cuvee.utils.progress import log_info, track_progress

_SEED_STRIDE = 1009
"""Each update advances the seed. Repeated noise would accumulate in a sampler's state instead of averaging out."""


def check_update_arguments(*arguments: Any) -> None:
    """Raise SettingError if none of the `arguments` of `update` is given."""
    if all(argument is None for argument in arguments):
        names = ", ".join(map(format_option, ("users", "items", "max_age")))
        raise SettingError(f"update needs new rows, {names} or {format_option('delete_users')}, got none of them.")


def update_model[State: ModelState](
    model: State,
    rows: Source,
    users: Source,
    items: Source,
    max_age: Any,
    delete_users: Any,
    communicator: Communicator = LOCAL_COMMUNICATOR,
) -> State:
    """Return the model after adding `rows` and the feature tables, and then applying `delete_users` and `max_age`.

    On partitions this is a collective operation, in which `rows` and `users` hold only this partition's users.
    """
    is_partition = communicator.partition_count > 1
    if model.data.global_counts is not None and not is_partition:
        raise SettingError("This is one partition of a partitioned model. Load its directory, and update that.")
    schema, data, out_of_fold = model.schema, drop_global_statistics(model.data), model.held_out
    if not (rows is None and users is None and items is None):
        schema, data = schema.extend(data, rows, users=users, items=items, communicator=communicator)
        out_of_fold = out_of_fold and _follow_replaced_rows(out_of_fold, model.data, data)

    is_recent = np.ones(len(data), np.bool_) if max_age is None else _find_recent_rows(data, max_age, communicator)
    is_kept_user = _find_kept_users(model, schema, delete_users, communicator)
    keep_mask = is_recent & is_kept_user[data.codes[USER]]
    if communicator.all_any("has no rows", not keep_mask.any()):
        options = (("max_age", max_age), ("delete_users", delete_users))
        option_names = " and ".join(format_option(name) for name, value in options if value is not None)
        raise DataError(f"{option_names} would leave {'a partition' if is_partition else 'the model'} without rows.")
    is_erasure = communicator.all_any("deletes users", not is_kept_user.all())
    if is_erasure or not keep_mask.all():
        out_of_fold = out_of_fold and _drop_rows(out_of_fold, keep_mask, is_erasure)
        # `select_users` needs the rows of the deleted users, to find the context values that only they have.
        data = data.take(is_recent | ~is_kept_user[data.codes[USER]])
    kept_users = None
    if is_erasure:
        kept_users = as_codes(np.flatnonzero(is_kept_user))
        schema, data = schema.select_users(data, kept_users, communicator)
        kept_users = kept_users[kept_users < model.data.sizes[USER]]
    elif not communicator.all_any("has changed", not _has_same_contents(data, model.data)):
        if schema.item_table is not model.schema.item_table:
            return replace(model, schema=schema)
        log_info("Nothing is new, so the model is unchanged.")
        return model

    data = synchronize_shard(data, communicator) if is_partition else data
    seed = model.seed + _SEED_STRIDE
    ensemble = replace(_refit_ensemble(model.ensemble, data, kept_users, seed), out_of_fold=out_of_fold or None)
    if not data.feedback_type.has_logistic_link:  # the weights keep their units, but the scale may have grown
        old = ensemble.blend.transform
        transform = replace(TargetTransform.from_targets(data), mean=old.mean, scale=old.scale)
        ensemble = replace(ensemble, blend=replace(ensemble.blend, transform=transform))
    choice_ensemble = model.choice_ensemble and _refit_ensemble(
        model.choice_ensemble, build_choice_events(data, ensemble), kept_users, seed
    )
    data = detach_shard(data) if is_partition else data
    return replace(model, schema=schema, data=data, ensemble=ensemble, choice_ensemble=choice_ensemble, seed=seed)


def _find_recent_rows(data: Dataset, max_age: Any, communicator: Communicator) -> Mask:
    """Return the rows within `max_age` of the latest row. A row without a time is kept."""
    if data.time is None:
        raise SettingError(f"{format_option('max_age')} needs a model that was fitted with a time column.")
    end_time = communicator.all_reduce_max("end time", data.time)
    is_stale = data.time < end_time - parse_duration("max_age", max_age)
    stale_count = communicator.all_reduce_sum("stale row count", np.count_nonzero(is_stale))
    log_info(f"Dropping {format_count(stale_count, 'row')} older than {max_age}.")
    return ~is_stale


def _find_kept_users(model: ModelState, schema: Schema, delete_users: Any, communicator: Communicator) -> Mask:
    """Return which of the user codes of `schema` are not in `delete_users`."""
    is_kept = np.ones(schema.sizes[USER], np.bool_)
    if delete_users is not None:
        check_has_ids(model, format_option("delete_users"), USER)
        is_kept[schema.get_vocabulary(USER).encode(read_ids(delete_users, schema, USER))] = False
        is_kept[UNKNOWN] = True
        deleted_count = communicator.all_reduce_sum("deleted user count", np.count_nonzero(~is_kept))
        log_info(f"Deleting {format_count(deleted_count, 'user')}.")
    return is_kept


def _refit_ensemble(ensemble: Ensemble, data: Dataset, kept_users: Codes | None, seed: int) -> Ensemble:
    def refit_predictor(index: int) -> FittedPredictor:
        predictor: FittedPredictor | None = ensemble.predictors[index]
        if kept_users is not None:
            predictor = predictor.select_users(kept_users) if isinstance(predictor, SupportsUserSelection) else None
        if isinstance(predictor, SupportsWarmStart):
            return predictor.refit(data, seed + index)
        return ensemble.settings[index].fit(data, seed + index)

    predictors = tuple(map(refit_predictor, track_progress(range(len(ensemble.predictors)), "Updating")))
    if estimate_all(predictors, data.queries.take(slice(1))).names != ensemble.blend.names:
        raise SettingError("These rows change which estimates the predictors give. Fit the model again.")
    return replace(ensemble, predictors=predictors)


def _has_same_contents(new: Dataset, old: Dataset) -> bool:
    def list_arrays(data: Dataset) -> list[Any]:
        features = [array for mode in data.modes if mode.features for array in mode.features.matrix.arrays]
        return [*data.codes, data.target, data.weight, data.time, data.event, *features]

    return new.sizes == old.sizes and all(map(_are_equal, list_arrays(new), list_arrays(old), strict=True))


def _are_equal(new: Any, old: Any) -> bool:
    return new is old or (new is not None and old is not None and np.array_equal(new, old, equal_nan=True))


def _follow_replaced_rows(table: HeldOut, old: Dataset, new: Dataset) -> HeldOut:
    """Return `table` with its row indices in `new`, where a rating that replaced another has shifted the later rows."""
    prefixes = (codes[: len(old)] for codes in new.codes)
    if not old.feedback_type.keeps_latest_duplicate or all(map(_are_equal, prefixes, old.codes, strict=True)):
        return table
    requested_keys, keys = (
        as_longs(data.codes[USER]) * new.sizes[ITEM] + data.codes[ITEM] for data in (old.take(table.rows), new)
    )
    order = np.argsort(keys, kind="stable")
    return replace(table, rows=as_codes(order[np.searchsorted(keys, requested_keys, sorter=order)]))


def _drop_rows(table: HeldOut, keep_mask: Mask, is_erasure: bool) -> HeldOut:
    """Return `table` without the queries of dropped rows. Erasure drops all lists, which cannot be traced to a user."""
    has_row = table.rows >= 0
    table = table.take(np.where(has_row, keep_mask[table.rows], not is_erasure))
    return replace(table, rows=as_codes(np.where(table.rows >= 0, np.cumsum(keep_mask)[table.rows] - 1, -1)))
