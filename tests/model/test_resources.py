"""Amounts as integers."""

import math
import random
from fractions import Fraction

import msgspec
import pytest

from shoal.model.resources import MAX_AMOUNT, UNIT, Resources, to_units

GIB = 2**30


def units(amount):
    return to_units("amount", amount)


def test_every_decimal_of_four_places_is_exact():
    assert all(units(number / 10_000) == number * (UNIT // 10_000) for number in range(20_000))


def test_large_decimals_are_exact_too():
    rng = random.Random(0)
    for number in (rng.randrange(1024 * 10_000) for _ in range(5000)):
        assert units(number / 10_000) == number * (UNIT // 10_000), number


def test_common_fractions_add_up_to_exactly_one():
    for parts in range(1, 17):
        assert all(units(some / parts) + units(1 - some / parts) == UNIT for some in range(parts + 1)), parts
        assert parts * units(1 / parts) == UNIT


def test_n_requests_for_one_nth_fit_in_one():
    assert [n for n in range(1, 10_001) if not UNIT - n < n * units(1 / n) <= UNIT] == []


def test_amounts_come_back_under_ray_s_names_without_zeros():
    resources = Resources.of(1.5, 2.0 * GIB, Fraction(1, 4), {"b": 2, "none": 0, "a": 0.5})
    assert resources.amounts() == {"CPU": 1.5, "memory": 2 * GIB, "GPU": 0.25, "a": 0.5, "b": 2}
    assert Resources().amounts() == {}


def test_equal_amounts_are_one_key_and_survive_a_message():
    one, other = Resources.of(1, custom={"a": 1, "b": 2}), Resources.of(1.0, custom={"c": 0, "b": 2, "a": 1.0})
    received = msgspec.msgpack.decode(msgspec.msgpack.encode(one), type=Resources)
    assert len({one, other, received}) == 1


def test_sums_are_taken_name_by_name_in_any_order():
    rng = random.Random(0)

    def any_resources():
        custom = {name: rng.randrange(8) / 4 for name in rng.sample("abcd", rng.randrange(4))}
        return Resources.of(rng.randrange(8) / 4, rng.randrange(3) * GIB, rng.choice([0, 0.5, 1, 2]), custom)

    for _ in range(300):
        parts = [any_resources() for _ in range(4)]
        total, amounts = sum(parts, Resources()), [part.amounts() for part in parts]
        assert total == (parts[3] + parts[1]) + (parts[0] + parts[2])
        assert total.amounts() == {name: sum(a.get(name, 0) for a in amounts) for name in set().union(*amounts)}


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        (Resources(), "nothing"),
        (Resources.of(1, gpus=2), "1 CPU, 2 GPUs"),
        (Resources.of(0.5, 1.5 * GIB, custom={"licence": 3}), "0.5 CPUs, 1.5 GiB of memory, 3 of 'licence'"),
    ],
)
def test_in_words(resources, words):
    assert str(resources) == words


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"cpus": -1}, ValueError, "num_cpus must be between 0 and"),
        ({"cpus": math.nan}, ValueError, "num_cpus must be between 0 and"),
        ({"cpus": MAX_AMOUNT + 1}, ValueError, "num_cpus must be between 0 and"),
        ({"cpus": 0.00001}, ValueError, "num_cpus must be 0 or at least 0.0001"),
        ({"cpus": "2"}, TypeError, "num_cpus must be a number, not '2'"),
        ({"gpus": True}, TypeError, "num_gpus must be a number"),
        ({"gpus": 1.5}, ValueError, "a fraction of one card or a whole number"),
        ({"memory": math.inf}, ValueError, "memory must be between 0 and"),
        ({"custom": {"a": -1}}, ValueError, r"resources\['a'\] must be between"),
        ({"custom": {"GPU": 1}}, ValueError, "'GPU' cannot name a custom resource"),
        ({"custom": {"": 1}}, ValueError, "cannot name a custom resource"),
        ({"custom": {3: 1}}, ValueError, "cannot name a custom resource"),
    ],
)
def test_a_mistake_names_its_option(given, error, message):
    with pytest.raises(error, match=message):
        Resources.of(**given)
