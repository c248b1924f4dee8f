"""Device names."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.model.devices import DeviceName

parse = DeviceName.parse
FULL = "/job:worker/replica:0/task:2/device:GPU:1"
numbers = st.none() | st.integers(0, 11)
names = st.builds(
    DeviceName,
    st.sampled_from([None, "ps", "w_1"]),
    numbers,
    numbers,
    st.sampled_from([None, "GPU", "XLA_CPU"]),
    numbers,
)


def test_a_full_name_has_five_values():
    name = parse(FULL)
    assert (name.job, name.replica, name.task, name.type, name.index) == ("worker", 0, 2, "GPU", 1)
    assert (name.is_full, parse("/job:worker/task:2/device:GPU:1").is_full) == (True, False)


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        (FULL, FULL),
        ("/gpu:1/task:2/replica:0/job:worker", FULL),
        ("/cpu:0", "/device:CPU:0"),
        ("GPU:1", "/device:GPU:1"),
        ("/device:gpu", "/device:GPU:*"),
        ("/gpu:*", "/device:GPU:*"),
        ("/device:*:3", "/device:*:3"),
        ("/job:*/replica:*/task:1/device:*:*", "/task:1"),
        ("/", ""),
        ("", ""),
    ],
)
def test_every_spelling_prints_in_one_form(text, printed):
    assert str(parse(text)) == printed


@pytest.mark.parametrize(
    "text",
    [
        *("worker", "/rack:1", "//task:1", "/task:1/", "/task:1\n", " /task:1", "/job:", "/job:1a", "/job:a-b"),
        *("/task:-1", "/task:x", "/task:1.5", "/task:٣", "/task:99999999999"),
        *("/task:1/task:2", "/task:*/task:2", "/cpu:0/device:GPU:0"),
        *("/gpu", "/gpu:", "/tpu:0", "/device:", "/device:GPU:", "/device:GPU:0:1"),
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="is not a device name"):
        parse(text)


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [("", True), ("/task:2", True), ("/gpu:*", True), (FULL, True), ("/task:20", False), ("/cpu:1", False)],
)
def test_an_absent_part_matches_anything(pattern, matches):
    assert parse(pattern).matches(FULL) == parse(FULL).matches(pattern) == parse(pattern).covers(FULL) == matches


def test_partial_names_can_match_without_covering():
    assert (parse("/task:1").matches("/gpu:0"), parse("/task:1").covers("/gpu:0")) == (True, False)


def test_names_sort_by_number():
    ordered = ["", "/task:2", "/task:2/cpu:0", "/task:2/gpu:9", "/task:2/gpu:10", "/task:10"]
    assert sorted(ordered[3:] + ordered[:3], key=parse) == ordered


@settings(derandomize=True, database=None, deadline=None)
@given(names, names)
def test_names_survive_printing_and_are_totally_ordered(one, other):
    assert {parse(str(one)), pickle.loads(pickle.dumps(one))} == {one}
    assert [one < other, one == other, one > other].count(True) == 1
