"""Top-k search and list filters against sorting."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array, random_array

from cuvee.arrays import as_codes, as_floats
from cuvee.data.sparse import Sparse
from cuvee.protocols import Eligibility
from cuvee.retrieval import inner_product_index
from cuvee.retrieval.filters import GroupCaps, ListFilter, compact_lists, select_best_candidates
from cuvee.retrieval.inner_product_index import InnerProductIndex
from cuvee.retrieval.top_k import find_top_products, order_items, take_first_eligible


def select_by_sorting(scores, count, allowed, seen):
    rows = []
    for row, is_seen in zip(scores, seen, strict=True):
        order = [item for item in np.argsort(-row, kind="stable") if allowed[item] and not is_seen[item]]
        rows.append((order + [0] * count)[:count])
    return rows


def generate_eligibility(random, user_count, item_count):
    allowed, seen = random.random(item_count) < random.random(), random.random((user_count, item_count)) < 0.3
    allowed[0] = False
    return allowed, seen, Eligibility(allowed, Sparse.from_scipy(csr_array(seen)))


@settings(deadline=None, max_examples=40, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 90), st.integers(1, 30))
def test_the_inner_product_search_equals_sorting_even_with_ties(seed, item_count, count):
    random = np.random.default_rng(seed)
    vectors = as_floats(random.integers(-2, 3, (item_count, 3)) * random.choice([0, 1, 8], (item_count, 1)))
    bias, query_vectors = as_floats(random.integers(-3, 3, item_count)), as_floats(random.integers(-2, 3, (7, 3)))
    allowed, seen, eligible = generate_eligibility(random, 7, item_count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inner_product_index, "TILE_SIZE", 70)  # so that searches can stop early
        lists = InnerProductIndex.build(vectors, bias).search(query_vectors, as_codes(range(7)), count, eligible)
    scores = query_vectors @ vectors.T + bias
    assert lists.items.tolist() == select_by_sorting(scores, count, allowed, seen)
    assert np.array_equal(lists.scores[lists.items > 0], np.take_along_axis(scores, lists.items, 1)[lists.items > 0])


@settings(deadline=None, max_examples=40, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 300), st.integers(1, 30))
def test_the_best_of_a_sparse_product_equals_sorting(seed, item_count, count):
    random = np.random.default_rng(seed)
    left, right = (
        random_array(shape, density=density, rng=random, data_sampler=lambda size: random.integers(-2, 4, size))
        for shape, density in (((7, 9), 0.3), ((9, item_count), random.random() ** 3))
    )
    allowed, seen, eligible = generate_eligibility(random, 7, item_count)
    lists = find_top_products(Sparse.from_scipy(left), as_codes(range(7)), Sparse.from_scipy(right), count, eligible)
    assert lists.items.tolist() == select_by_sorting((left @ right).toarray(), count, allowed, seen)


def test_group_caps_keep_the_first_items_of_each_group():
    # Items 1 to 3 are in group 0, items 3 and 4 in group 1, and items 5 and 6 in none.
    groups = Sparse.from_pairs(as_codes([1, 2, 3, 3, 4]), as_codes([0, 0, 0, 1, 1]), (7, 2))
    lists = as_codes([[1, 2, 3, 4, 5, 6], [3, 4, 0, 2, 1, 6]])
    capped = GroupCaps(groups, as_codes([2, 1])).apply(lists, 4)
    assert capped.tolist() == [[1, 2, 0, 4, 5, 0], [3, 0, 0, 2, 0, 6]]
    assert compact_lists(capped, 4).tolist() == [[1, 2, 4, 5], [3, 2, 6, 0]]


def cap_by_counting(items, memberships, caps, length):
    kept, counts = [], np.zeros(len(caps), int)
    for item in items:
        if item and len(kept) < length and (counts + memberships[item] <= caps).all():
            kept.append(item)
            counts += memberships[item]
    return kept + [0] * (length - len(kept))


def generate_caps(random, item_count):
    memberships, caps = random.random((item_count, 4)) < 0.3, as_codes(random.integers(1, 3, 4))
    return memberships, caps, GroupCaps(Sparse.from_scipy(csr_array(memberships)), caps)


@pytest.mark.parametrize("user_count", [1, 7])
def test_one_order_for_all_users_equals_sorting(user_count):
    random = np.random.default_rng(3)
    scores, users = as_floats(random.integers(0, 9, 60)), as_codes(range(user_count))
    allowed, seen, eligible = generate_eligibility(random, user_count, 60)
    for count in (3, 60):
        expected = select_by_sorting(np.tile(scores, (user_count, 1)), count, allowed, seen)
        assert take_first_eligible(order_items(scores), users, count, eligible).tolist() == expected


@settings(deadline=None, max_examples=30, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 12), st.booleans())
def test_the_best_candidates_under_caps_equal_a_greedy_pass(seed, k, has_caps):
    random = np.random.default_rng(seed)
    memberships, caps, group_caps = generate_caps(random, 40)
    scores, is_candidate = as_floats(random.integers(-4, 4, (5, 40))), random.random((5, 40)) < random.random((5, 1))
    is_candidate[:, 0] = is_candidate[2] = False
    rows, items = map(np.ascontiguousarray, is_candidate.nonzero())
    allowed = np.ones(40, bool)
    lists = select_best_candidates(
        rows, as_codes(items), scores[rows, items], (5, k), allowed, group_caps if has_caps else None
    )
    ordered = select_by_sorting(scores, 40, allowed, ~is_candidate)
    assert lists.items.tolist() == [cap_by_counting(row, memberships * has_caps, caps, k) for row in ordered]
    assert np.array_equal(lists.scores, np.take_along_axis(scores, lists.items, 1) * (lists.items > 0))


def test_the_list_filter_removes_denied_items_and_adds_a_capped_list():
    # Items 1 to 12 are one group, with a cap of 1 in a list and of 10 among the candidates.
    groups = Sparse.from_pairs(as_codes(range(1, 13)), as_codes([0] * 12), (16, 1))
    denied = Sparse.from_pairs(as_codes([3]), as_codes([1]), (5, 16))
    list_filter = ListFilter(slice(2, 5), denied, GroupCaps(groups, as_codes([1])), np.arange(16) > 0, 2)
    lists, out = as_codes([[*range(1, 12), 13], range(1, 13), [1, 2, *[0] * 10]]), np.full((3, 13), -1, np.int32)
    is_short = list_filter.filter_candidates(lists, as_codes(range(3)), out)
    assert out[:, :11].tolist() == [[*range(1, 11), 13], [*range(2, 12), 0], [1, 2, *[0] * 9]]
    assert out[:, 11:].tolist() == [[1, 13], [2, 0], [1, 0]]
    assert is_short.tolist() == [False, True, False]
