"""The steps of `cuvee.fit` after reading: choose a plan for the data's shape, and train it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cuvee.data.dataset import Dataset
from cuvee.data.event_values import learn_event_values, name_event_types
from cuvee.data.schema import Schema
from cuvee.models.recommender.model import Model
from cuvee.models.recommender.state import CHOICE_EVENT_NAMES, build_choice_events
from cuvee.options import Effort, format_option
from cuvee.pipelines.defaults.explicit_feedback import plan_explicit_feedback
from cuvee.pipelines.defaults.fields import adapt_plan_to_fields
from cuvee.pipelines.defaults.implicit_feedback import choose_list_folds, plan_choices, plan_implicit_feedback
from cuvee.training.executors import Executor, run_locally
from cuvee.training.folds.rows import RowFolds
from cuvee.training.plan import Plan, PlanOverrides
from cuvee.training.trainer import train
from cuvee.utils.progress import log_info, rewrite_messages


@dataclass(frozen=True)
class RecommenderPipeline:
    """The user's choices that do not concern reading. It is sent to a cluster's workers, so it is picklable."""

    effort: Effort = "standard"
    overrides: PlanOverrides = PlanOverrides()  # noqa: RUF009
    seed: int = 0

    def build_plan(self, data: Dataset) -> Plan:
        """Return the default plan for `data`, with the user's overrides. On a cluster it is a collective operation."""
        if data.feedback_type.has_target:
            plan = adapt_plan_to_fields(data, self.effort, plan_explicit_feedback(data, self.effort))
        else:
            plan = plan_implicit_feedback(data, self.effort)
        return plan.with_overrides(self.overrides)

    def train_model(
        self,
        schema: Schema,
        data: Dataset,
        executor: Executor = run_locally,
        adapt_plan: Callable[[Plan, Dataset], Plan] = lambda plan, data: plan,
    ) -> Model:
        """Return the model of `data`. A cluster's `adapt_plan` removes what cannot be fitted on partitions."""
        data = learn_event_values(data)
        _log_event_statistics(schema, data)
        folds = RowFolds() if data.feedback_type.has_target else choose_list_folds(self.effort)
        with rewrite_messages(partial(name_event_types, schema.event_names)):
            ensemble = train(data, adapt_plan(self.build_plan(data), data), folds, self.seed, executor)
        model = Model(schema=schema, data=data, ensemble=ensemble, seed=self.seed)
        if not self._needs_choice_ensemble(data):
            return model
        log_info("For lists, learning which items users choose and like.")
        events = build_choice_events(data, ensemble)
        plan = adapt_plan(plan_choices(events, self.effort), events)
        choice_folds = choose_list_folds("quick", is_for_choices=True)
        with rewrite_messages(partial(name_event_types, CHOICE_EVENT_NAMES)):
            choice_ensemble = train(events, plan, choice_folds, self.seed, executor)
        return replace(model, choice_ensemble=replace(choice_ensemble, out_of_fold=None))

    def _needs_choice_ensemble(self, data: Dataset) -> bool:
        """Predictors that the user names are the whole model, so its lists are by expected rating."""
        has_ids = all(mode.has_ids for mode in data.modes[:2])
        return not data.feedback_type.has_logistic_link and has_ids and self.overrides.predictors is None


def _log_event_statistics(schema: Schema, data: Dataset) -> None:
    if data.event_values is not None:
        values = ", ".join(
            f"{name} {value:.2f}" for name, value in zip(schema.event_names, data.event_values, strict=True)
        )
        log_info(f"Learned event values: {values}.")
    if data.feedback_type.has_target or data.time is None:
        return
    is_later = data.find_last_events() if data.is_time_ordinal else data.time > np.nanquantile(data.time, 0.9)
    later = data.take(is_later & data.is_target_row)
    if len(later) and (is_repeat := data.take(~is_later).seen_pairs.contains(*later.codes[:2])).any():
        log_info(
            f"{is_repeat.mean():.0%} of the latest events are repeats. Lists include them with "
            f"{format_option('include_seen', True)}."
        )
