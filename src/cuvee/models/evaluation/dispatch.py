"""The choice between evaluating predictions and evaluating lists."""

from cuvee.data.io import Source
from cuvee.errors import SettingError
from cuvee.models.evaluation.holdout import refit_with_holdout
from cuvee.models.evaluation.pointwise import PointwiseEvaluation
from cuvee.models.evaluation.top_k import ListEvaluation
from cuvee.models.recommender.fold_in import fold_in_history
from cuvee.models.recommender.recommendation import LAST_EVENT, ListOptions
from cuvee.models.recommender.state import ModelState
from cuvee.options import format_option
from cuvee.utils.collectives import LOCAL_COMMUNICATOR, Communicator


def run_evaluation(
    model: ModelState,
    test: Source,
    options: ListOptions,
    evaluates_lists: bool = False,
    history: Source = None,
    level: float = 0.8,
    users: Source = None,
    communicator: Communicator = LOCAL_COMMUNICATOR,
) -> PointwiseEvaluation | ListEvaluation:
    """Evaluate lists for implicit feedback or if any list option is given, and otherwise predictions.

    On a cluster this is a collective operation, in which `test` holds only this partition's users.
    """
    if test is None and history is not None:
        raise SettingError(f"{format_option('history')} needs a test table with those users' other rows, got none.")
    serving = model if history is None else fold_in_history(model, history, users)
    has_list_option = options.include_seen or options.query_time is not None or options.rank_by is not None
    if not (evaluates_lists or has_list_option) and model.data.feedback_type.has_target:
        if test is None:
            return PointwiseEvaluation.from_out_of_fold(model, level).gather_rows(communicator)
        return PointwiseEvaluation.from_test(serving, test, level, users, options.items, communicator)
    if test is not None:
        return ListEvaluation.from_test(serving, model, test, options, users, communicator)
    refitted, rows = refit_with_holdout(model, is_next_event=options.query_time == LAST_EVENT)
    return ListEvaluation.from_rows(refitted, refitted, rows, options, communicator=communicator)
