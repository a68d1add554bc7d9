import asyncio
import json

import pytest
from polars.testing import assert_frame_equal

import cuvee
from cuvee.server import calls
from cuvee.server.batching import RequestBatcher
from cuvee.server.calls import MethodCall, RequestError
from cuvee.server.model_reloader import ServedModel
from cuvee.server.schemas import get_body_classes


def create_call(model, body):
    contents = json.dumps(body)
    parsed = get_body_classes(type(model))["recommend"].model_validate_json(contents)
    return MethodCall(ServedModel(model, None), "recommend", parsed, len(contents))


def execute_concurrently(model, bodies, cancelled_index=None):
    async def execute_calls():
        batcher = RequestBatcher()
        tasks = [asyncio.create_task(batcher.execute(create_call(model, body))) for body in bodies]
        if cancelled_index is not None:
            asyncio.get_running_loop().call_soon(tasks[cancelled_index].cancel)
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(execute_calls())


def test_merged_calls_get_their_own_results(model, monkeypatch):
    bodies = [{"users": [user], "k": 3} for user in (3, "4", "unknown", 3)]
    bodies += [{"users": [5], "k": 2}]
    bodies += [{"users": [user], "allow": list(range(8))} for user in (6, 7)]  # These lists are shorter than k.
    expected, requested_users, recommend = [model.recommend(**body) for body in bodies], [], cuvee.Model.recommend

    def record_users(self, users, **options):
        requested_users.append(users.to_list())
        return recommend(self, users, **options)

    get_body_classes(cuvee.Model)  # It reads the signature of the original method.
    monkeypatch.setattr(cuvee.Model, "recommend", record_users)
    for result, expected_result in zip(execute_concurrently(model, bodies), expected, strict=True):
        assert_frame_equal(result, expected_result, abs_tol=1e-5)
    assert requested_users == [["3", "4", "3"], ["6", "7"], ["unknown"], [5], [6], [7]]


def test_cancelled_call_does_not_affect_the_others(model):
    first, cancelled, last = execute_concurrently(model, [{"users": [user], "k": 1} for user in (3, 4, 5)], 1)
    assert isinstance(cancelled, asyncio.CancelledError)
    assert (first["user"].item(), last["user"].item()) == (3, 5)


def test_each_call_of_an_invalid_batch_gets_the_error(model):
    errors = execute_concurrently(model, [{"users": [user], "context": {"mood": "calm"}} for user in (3, 4)])
    assert [error.field_name for error in errors] == ["context", "context"]


def test_size_of_the_actual_result_is_bounded(model, monkeypatch):
    monkeypatch.setattr(calls, "MAX_RESPONSE_BYTES", 1000)
    assert len(create_call(model, {"users": [3], "k": 2}).execute()) == 2
    with pytest.raises(RequestError, match="could exceed 1,000 bytes"):
        create_call(model, {"users": [3], "k": 40}).execute()
