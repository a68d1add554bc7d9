import gc
import gzip
import io
import json
import math
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from xxhash import xxh3_64

from cuvee.arrays import Floats, as_codes, as_floats, as_longs, pad_columns
from cuvee.data.dataset import Dataset, Features, Mode
from cuvee.data.sparse import Sparse
from cuvee.errors import ModelFileError, SettingError
from cuvee.storage import compression, copy_uncompressed, load, save
from cuvee.storage.container import MAGIC, PREAMBLE, VERSION
from cuvee.stored import STORED_TYPES, stored

if TYPE_CHECKING:
    from cuvee.arrays import Codes
    from cuvee.protocols import FittedPredictor


class Checked(Protocol):
    def check(self): ...


@stored("test box")
class Box:
    anything: Any = None
    part: Checked | None = None
    codes: Codes | None = None
    fitted: tuple[FittedPredictor, ...] = ()
    columns: dict[str, Floats] = field(default_factory=dict)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("storage") / "model.cuvee"


def create_sample():
    matrix = Sparse(
        indptr=as_longs([0, 1, 1, 3]), indices=as_codes([1, 0, 1]), values=as_floats([1, 2, 3]), column_count=2
    )
    users = Mode(name="user", size=3, features=Features(matrix=matrix, groups=as_codes([0, 0]), names=("age",)))
    codes = (as_codes([1, 2, 2, 1]), as_codes([1, 4, 3, 2]))
    data = Dataset(modes=(users, Mode(name="item", size=5)), codes=codes, target=as_floats([5, 4, 3, 2]))
    return data, Box(anything=pad_columns(np.ones((3, 2))), codes=as_codes([0, 1, 2]))


def save_bytes(path, value):
    save(value, path)
    return path.read_bytes()


def load_bytes(path, contents):
    path.write_bytes(contents)
    return load(path)


def split_file(contents):
    end = PREAMBLE.size + PREAMBLE.unpack_from(contents)[3]
    return json.loads(contents[PREAMBLE.size : end]), contents[end + -end % 64 :]


def build_file(header, arrays):
    """Return a file with a correct checksum and arbitrary contents, as docs/model-file.md specifies it."""
    text = json.dumps(header).encode()
    body = text + bytes(-(40 + len(text)) % 64) + arrays
    return PREAMBLE.pack(MAGIC, VERSION, 40 + len(body), len(text), xxh3_64(body).intdigest()) + body


def are_identical(left, right):
    if type(left) is not type(right):
        return False
    if isinstance(left, tuple):
        return all(map(are_identical, left, right, strict=True))
    if isinstance(left, dict):
        return are_identical(tuple(left.items()), tuple(right.items()))
    if isinstance(left, np.ndarray | np.generic):
        return (left.dtype, left.shape, left.tobytes()) == (right.dtype, right.shape, right.tobytes())
    return are_identical(vars(left), vars(right)) if type(left) in STORED_TYPES.values() else repr(left) == repr(right)


numbers = st.sampled_from(["?", "i1", "u2", "i4", "i8", "u8", "f4", "f8", "M8[ms]"]).map(np.dtype)
arrays = hnp.arrays(numbers | st.just("U3"), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | numbers.flatmap(hnp.from_dtype)
values = st.recursive(
    leaves | arrays | arrays.map(np.transpose),
    lambda inner: st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner) | inner.map(lambda v: Box(anything=v)),
    max_leaves=6,
)


@given(values)
@settings(max_examples=80, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
def test_any_value_round_trips(path, value):
    save(value, path)
    assert are_identical(load(path), value)


def test_special_values_round_trip(path):
    value = (math.nan, -math.inf, -0.0, np.float32("nan"), 2**70, {"array": 0}, np.arange(9)[::-2], create_sample())
    assert are_identical(load_bytes(path, build_file(*split_file(save_bytes(path, value)))), value)


def test_shared_references_are_stored_once_and_restored(path):
    big = np.ones(100_000, np.float32)
    box = Box(anything=big)
    assert len(save_bytes(path, (box, box, big))) < 1.01 * big.nbytes
    first, second, array = load(path)
    assert first is second and first.anything is array


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Box(anything={"a": (1, json.JSONDecoder())}), r"Box.anything\['a'\]\[1\] is of type json.decoder.JSONDecoder"),
        (np.array([None]), "array of object"),
        (np.ma.array([1]), "MaskedArray"),
        ({1: 2}, "dicts with string keys"),
        (Box(columns={"a": np.ones(1)}), "Box.columns is declared"),
        (Box(codes=np.ones(1, np.int64)), "Box.codes is declared"),
        (Box(part=Box()), "Box.part is declared"),
        (Box(fitted=None), "Box.fitted is declared"),
        (Mode(name="user", size=1.0), "declared as int"),
        (Mode(name="user", size=0), "consistency check failed"),
    ],
)
def test_save_rejects_what_load_would_reject(path, value, message):
    previous_contents = save_bytes(path, Box(part=create_sample()[0], codes=as_codes([1]), fitted=(Box(),)))
    with pytest.raises(ModelFileError, match=message):
        save(value, path)
    assert path.read_bytes() == previous_contents


def test_each_load_error_names_its_cause(path):
    contents = save_bytes(path, Box(anything=np.array([True])))
    header, body = split_file(contents)
    for corrupt, message in {
        b"user,item\n": "not a cuvee model",
        contents[:20]: "truncated",
        contents[:-1]: "truncated",
        contents + b"\0": "corrupt or was modified",
        contents[:-1] + b"\0": "corrupt or was modified",
        contents[:8] + bytes([VERSION + 1]) + contents[9:]: "Upgrade cuvee",
        build_file(header, b"\2"): "only 0 and 1",
        build_file(json.loads(json.dumps(header).replace("|b1", "|O")), body): "plain dtype",
        build_file(json.loads(json.dumps(header).replace("test box", "gone")), body): "'gone'. Import the module",
    }.items():
        with pytest.raises(ModelFileError, match=message):
            load_bytes(path, corrupt)
    with pytest.raises(ModelFileError, match="No such file"):
        load(path.with_name("absent"))


def test_every_truncation_and_every_changed_byte_is_rejected(path):
    contents = save_bytes(path, create_sample()[1])
    for offset in range(len(contents)):
        for corrupt in (contents[:offset], contents[:offset] + bytes([contents[offset] ^ 1]) + contents[offset + 1 :]):
            with pytest.raises(ModelFileError, match="Cannot load"):
                load(io.BytesIO(corrupt))


def iterate_entries(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from iterate_entries(node[key])


def generate_forged_files(contents):
    invalid_values = [
        None,
        True,
        -1,
        0,
        2,
        2**63,
        0.5,
        "<u4",
        "<f8",
        "mode",
        [],
        [3, 1],
        [1, 3],
        {},
        {"array": 0},
        {"object": 0},
    ]
    header, body = split_file(contents)
    for parent, key in iterate_entries(header):
        original = parent[key]
        for parent[key] in invalid_values:
            yield build_file(header, body)
        parent[key] = original
    for offset in range(len(body)):
        yield build_file(header, body[:offset] + b"\xff" + body[offset + 1 :])


def test_forged_file_is_rejected_or_safe_to_index(path):
    outcomes = set()
    for forged in generate_forged_files(save_bytes(path, create_sample()[0])):
        try:
            data = load(io.BytesIO(forged))
        except ModelFileError:
            outcomes.add("rejected")
            continue
        if not isinstance(data, Dataset):
            continue
        outcomes.add("loaded")
        for codes, mode in zip(data.codes, data.modes, strict=True):
            assert codes.dtype == np.int32 and codes.shape == data.target.shape
            assert all(0 <= code < mode.size for code in codes.tolist())
            if matrix := mode.features and mode.features.matrix:
                assert matrix.indptr.shape == (mode.size + 1,) and matrix.indptr.dtype == np.int64
                assert matrix.indptr.tolist() == sorted(matrix.indptr.tolist()) and matrix.indptr[0] == 0
                assert matrix.indices.shape == matrix.values.shape == (matrix.indptr[-1],)
                assert all(0 <= column < len(mode.features.groups) for column in matrix.indices.tolist())
    assert outcomes == {"rejected", "loaded"}


@pytest.mark.parametrize("mmap", [False, True])
def test_loaded_arrays_are_aligned_writable_and_private(path, mmap):
    contents = save_bytes(path, (np.ones(3, np.int8), np.ones(5)))
    small, large = load(path, mmap=mmap)
    assert small.ctypes.data % 64 == large.ctypes.data % 64 == 0
    large[0] = 7
    assert path.read_bytes() == contents
    save(large, path)
    assert large.tolist() == load(path).tolist() == [7, 1, 1, 1, 1]


@pytest.mark.parametrize(("mmap", "expected"), [(False, 1), (True, 0)])
def test_overwriting_the_file_in_place_changes_only_a_mapped_value(path, mmap, expected):
    other_contents = save_bytes(path, np.zeros(10_000))
    save(np.ones(10_000), path)
    loaded = load(path, mmap=mmap)
    with path.open("r+b") as file:
        file.write(other_contents)
    assert loaded.mean() == expected


@pytest.mark.parametrize("mmap", [False, True])
def test_arrays_are_freed_without_the_garbage_collector(path, mmap):
    gc.disable()
    try:
        box = Box(anything=np.ones(3))
        save(box, path)
        loaded = load(path, mmap=mmap)
        references = [weakref.ref(box.anything), weakref.ref(loaded.anything)]
        del box, loaded
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_file_objects_hold_the_same_bytes_as_a_path(path):
    value, buffer = create_sample(), io.BytesIO()
    save(value, buffer)
    assert buffer.getvalue() == save_bytes(path, value)
    buffer.seek(0)
    assert are_identical(load(buffer), value) and not buffer.closed
    with gzip.open(path, "wb") as file:
        save(value, file)
    with gzip.open(path) as file:
        assert are_identical(load(file), value)


def test_value_round_trips_through_a_pipe():
    read_descriptor, write_descriptor = os.pipe()
    with ThreadPoolExecutor() as pool, os.fdopen(read_descriptor, "rb") as reader:
        loaded = pool.submit(load, reader)
        with os.fdopen(write_descriptor, "wb") as writer:
            save(create_sample(), writer)
        assert are_identical(loaded.result(), create_sample())


def test_unsuitable_file_objects_are_rejected():
    with pytest.raises(SettingError, match="binary file object, got StringIO"):
        save(1, io.StringIO())
    with pytest.raises(SettingError, match="must be a path if mmap=True"):
        load(io.BytesIO(), mmap=True)


@pytest.mark.parametrize(("name", "message"), [("test box", "already registered"), ("cuvee.mode", "reserved")])
def test_registered_and_built_in_tags_cannot_be_taken(name, message):
    registered_types = dict(STORED_TYPES)
    with pytest.raises(SettingError, match=message):
        stored(name)(type("Other", (), {}))
    assert registered_types == STORED_TYPES


def test_redefinition_of_the_same_class_replaces_it(monkeypatch):
    monkeypatch.setitem(STORED_TYPES, "test redefined", type("Redefined", (), {}))
    redefined = stored("test redefined")(type("Redefined", (), {}))
    assert STORED_TYPES["test redefined"] is redefined


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("dtype", ["?", "i4", "f4", "f8", "U3"])
def test_compressed_array_is_restored_exactly(path, dtype, mmap):
    array = np.random.default_rng(0).integers(3, size=(600, 500)).astype(dtype).T
    assert len(save_bytes(path, (np.ones(3), array, np.ones(5)))) < array.nbytes / 2
    _, loaded, last = load(path, mmap=mmap)
    assert loaded.dtype == array.dtype and np.array_equal(loaded, array) and last.tolist() == [1] * 5
    assert loaded.flags.writeable and loaded.ctypes.data % 64 == 0


def test_an_uncompressed_copy_holds_the_same_values(path, tmp_path):
    array = np.arange(2**17) // 1000
    assert len(save_bytes(path, array)) < array.nbytes / 2
    copy_uncompressed(path, copy_path := tmp_path / "copy")
    assert copy_path.stat().st_size > array.nbytes and np.array_equal(load(copy_path, mmap=True), array)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ModelFileError, match="truncated"):
        copy_uncompressed(path, copy_path)


def test_incompressible_array_and_arrays_beyond_the_total_limit_are_stored_uncompressed(path, monkeypatch):
    monkeypatch.setattr(compression, "MAX_TOTAL_BYTES", 2**19)
    arrays = np.random.default_rng(0).random(2**15), np.zeros(2**15), np.ones(2**15)
    header, _ = split_file(save_bytes(path, arrays))
    assert ["compressed_size" in layout for layout in header["arrays"]] == [False, True, False]


@pytest.mark.parametrize(
    ("length", "message"),
    [(2**15 - 1, "size of its dtype"), (2**15 + 1, "size of its dtype"), (2**40, "must hold at most")],
)
def test_compressed_array_of_another_size_is_rejected(path, length, message):
    header, arrays = split_file(save_bytes(path, np.zeros(2**15)))
    header["arrays"][0]["shape"] = [length]
    with pytest.raises(ModelFileError, match=message):
        load_bytes(path, build_file(header, arrays))
