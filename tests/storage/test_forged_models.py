"""A model file with a valid checksum and invalid contents is rejected, or keeps every kernel within its arrays.

Compiled code does not check bounds, so the kernels run here as plain Python, where such an access is an IndexError.
"""

import io
import sys
import traceback
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee.arrays import LANES
from cuvee.kernels import simd, top_k
from cuvee.models.recommender import ranking
from cuvee.storage import container
from cuvee.storage.serialization import serialize
from cuvee.stored import STORED_TYPES
from cuvee.training import model_selection
from cuvee.utils.parallel import limit_threads

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

USER_COUNT, ITEM_COUNT = 6, 7
GIBBS = cuvee.Factorization(rank=2, solver=cuvee.Gibbs(sweeps=1, ordinal=True))
ALS = cuvee.Factorization(rank=2, solver=cuvee.ALS(confidence=5.0, penalty=1.0, feature_penalty=1.0, iterations=1))
PREDICTORS = {
    "Gibbs": ("ratings", GIBBS),
    "Neighbours": ("ratings", cuvee.Neighbours()),
    "Sittings": ("ratings", cuvee.Sittings()),
    "GaussianProcess": ("ratings", cuvee.GaussianProcess(factorization=GIBBS)),
    "Crossed": ("clicks", cuvee.Crossed(factorization=cuvee.Factorization(rank=2, solver=cuvee.SGD(epochs=1)))),
    "FieldFactorization": ("clicks", cuvee.FieldFactorization(rank=2, max_epochs=1)),
    "FieldBoosting": ("clicks", cuvee.FieldBoosting(max_crosses=1)),
    "ALS": ("implicit", ALS),
    "UpNext": ("implicit", cuvee.UpNext()),
    "Popularity": ("implicit", cuvee.Popularity()),
    "Trending": ("implicit", cuvee.Trending()),
    "Repeats": ("implicit", cuvee.Repeats()),
    "GraphFilter": ("implicit", cuvee.GraphFilter(rank=2)),
    "SequenceFactorization": ("implicit", cuvee.SequenceFactorization(rank=2, epochs=1)),
    "ContextPopularity": ("implicit", cuvee.ContextPopularity()),
}


class Vector(np.ndarray):
    """An immutable value, as in a register: `+=` creates a new one."""

    __iadd__, __imul__ = np.ndarray.__add__, np.ndarray.__mul__


def slice_lanes(array, offset, count=LANES):
    if not 0 <= offset <= array.size - count:
        raise IndexError(offset)
    return array.reshape(-1)[offset : offset + count]


PYTHON_SIMD = {
    "load": lambda array, offset: slice_lanes(array, offset).copy().view(Vector),
    "store": lambda array, offset, value: np.copyto(slice_lanes(array, offset), value),
    "splat": lambda value: np.full(LANES, value, np.float32).view(Vector),
    "load_splat": lambda array, offset: slice_lanes(array, offset, 1).repeat(LANES),
    "total": lambda value: np.asarray(value).sum(),
    "any_above": lambda value, limit: bool((np.asarray(value) > limit).any()),
    "prefetch": lambda array, offset: None,
}


def interpret_kernels(monkeypatch):
    intrinsics = {id(getattr(simd, name)): function for name, function in PYTHON_SIMD.items()}
    for module in [module for name, module in sys.modules.items() if name.startswith("cuvee.")]:
        for name, value in list(vars(module).items()):
            if function := intrinsics.get(id(value)) or getattr(value, "py_func", None):
                monkeypatch.setattr(module, name, function)
    monkeypatch.setattr(
        top_k, "ITEM_MASK", np.int64(top_k.ITEM_MASK)
    )  # Numba widens int32 operands, and NumPy does not
    monkeypatch.setattr(ranking, "get_candidate_depth", lambda k: k)  # so small a catalog would skip retrieval


@pytest.fixture(autouse=True)
def _run_quietly_on_one_thread():
    with cuvee.quietly(), limit_threads(1):
        yield


def build_rows(feedback, user_count=USER_COUNT):
    users, items = np.indices((user_count, ITEM_COUNT)).reshape(2, -1)
    rows = pl.DataFrame({"user": users, "item": items, "time": 1.7e9 + 61 * np.arange(len(users)), "device": items % 2})
    targets = {"ratings": {"rating": (users * items) % 5 + 1}, "clicks": {"click": (users + items) % 2}, "implicit": {}}
    rows = rows.with_columns(pl.col("device").cast(str) + "x", **targets[feedback])
    return rows.filter((users + 2 * items) % 5 < 3)


@cache
def fit_model(name):
    feedback, predictor = PREDICTORS[name]
    context = ["device"] if feedback == "clicks" or name == "ContextPopularity" else []
    items = {"item": np.arange(ITEM_COUNT), "year": np.arange(ITEM_COUNT) ** 2.5}
    return cuvee.fit(build_rows(feedback), feedback=feedback, context=context, items=items, predictors=[predictor])


def list_failures(model):
    """Return the exceptions that calls on the first and last entities raise."""
    users, last_item = [0, USER_COUNT - 1], ITEM_COUNT - 1
    history = build_rows(model.data.feedback).tail(2).drop("user")
    calls = [
        lambda: model.predict({"user": users, "item": [0, last_item], "time": 1.7e9 + 600}),
        lambda: model.recommend(users, k=1, include_seen=True, because=1),
        lambda: model.recommend(history=history, k=1),
    ]
    failures = []
    for call in calls:
        try:
            call()
        except Exception as error:
            failures.append(error)
    return failures


def is_out_of_bounds(error):
    """Return whether `error` is an invalid access in a kernel. Any other exception corrupts no memory."""
    path = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    # A negative index overflows when it is made unsigned. The random generator's arithmetic overflows by design.
    is_in_kernel = (path.parent.name == "kernels" and path.name != "random.py") or path == Path(__file__)
    return isinstance(error, IndexError | OverflowError) and is_in_kernel


def corrupt_array(array):
    yield from (array[:-1], array[..., None]) if array.ndim == 1 else (array[:-1], array[..., :-1])
    if array.dtype.kind == "i":
        yield from (array + 1, array - 1)


def generate_forgeries(description, arrays, is_selected):
    """Change each field of the last object of each selected type in place, and yield its name and the arrays."""
    objects = description["objects"]
    for tag, entry in {entry["type"]: entry for entry in objects}.items():
        fields = entry["fields"] if is_selected(STORED_TYPES[tag].__module__) else {}
        for name, original in list(fields.items()):
            match original:
                case {"array": index}:
                    changes = [({"array": len(arrays)}, [array]) for array in corrupt_array(arrays[index])]
                case {"object": index}:
                    earlier = objects[: objects.index(entry)]
                    others = [at for at, other in enumerate(earlier) if other["type"] == objects[index]["type"]]
                    changes = [(None, []), *(({"object": at}, []) for at in others[:2] if at != index)]
                case list():
                    changes = [(original[:-1], []), (original[::-1], [])]
                case int():
                    changes = [(-1, []), (original + 1, [])]
                case _:
                    changes = []
            for fields[name], added in changes:
                yield f"{tag}.{name}", [*arrays, *added]
            fields[name] = original


def assert_forgeries_are_safe(model, is_selected, monkeypatch):
    interpret_kernels(monkeypatch)
    assert list_failures(model) == []
    description, arrays = serialize(model)
    rejected_count, unsafe_fields = 0, set()
    for field, forged_arrays in generate_forgeries(description, arrays, is_selected):
        container.write(file := io.BytesIO(), description, forged_arrays)
        try:
            forged = cuvee.load(io.BytesIO(file.getvalue()))
        except cuvee.ModelFileError:
            rejected_count += 1
            continue
        if any(map(is_out_of_bounds, list_failures(forged))):
            unsafe_fields.add(field)
    assert rejected_count and not unsafe_fields


def test_the_interpreter_detects_an_out_of_bounds_read(monkeypatch):
    model = fit_model("UpNext")
    predictor = model.predictors[0]
    forged = replace(predictor, table=replace(predictor.table, values=predictor.table.values[:1]))
    interpret_kernels(monkeypatch)
    assert any(
        map(is_out_of_bounds, list_failures(replace(model, ensemble=replace(model.ensemble, predictors=(forged,)))))
    )


@pytest.mark.parametrize("name", PREDICTORS)
def test_a_forged_predictor_keeps_kernels_within_bounds(name, monkeypatch):
    prefixes = ("cuvee.predictors", "cuvee.trees", "cuvee.data.sparse")
    assert_forgeries_are_safe(fit_model(name), lambda module: module.startswith(prefixes), monkeypatch)


@pytest.mark.parametrize(
    ("feedback", "combiner"),
    [
        ("ratings", cuvee.RandomTrees(trees=1, depth=2)),
        ("clicks", "weighted"),
        ("implicit", cuvee.BoostedTrees(trees=1)),
    ],
)
def test_forged_rows_and_blends_keep_kernels_within_bounds(feedback, combiner, monkeypatch):
    monkeypatch.setattr(model_selection, "_MIN_SEGMENT_ROWS", 12)
    monkeypatch.setattr(model_selection._Stage, "outperforms", lambda *_: True)  # so that the combiner is stored
    predictor = cuvee.UpNext() if feedback == "implicit" else cuvee.Sittings()
    model = cuvee.fit(build_rows(feedback, 80), predictors=[predictor], combiner=combiner, chunks=4)
    assert model.ensemble.has_fitted_blend
    prefixes = ("cuvee.blending", "cuvee.trees", "cuvee.training", "cuvee.models", "cuvee.data.dataset")
    assert_forgeries_are_safe(model, lambda module: module.startswith(prefixes), monkeypatch)
