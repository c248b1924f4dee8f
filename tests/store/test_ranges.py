"""Ranges of an arena, checked against a plain map of its pages."""

import random
import re

import pytest

from shoal.store.ranges import PAGE, Ranges, rounded


@pytest.mark.parametrize(("size", "pages"), [(0, 0), (1, 1), (PAGE, 1), (PAGE + 1, 2)])
def test_sizes_are_rounded_up_to_pages(size, pages):
    assert rounded(size) == pages * PAGE


def test_an_arena_fills_exactly_and_a_refusal_changes_nothing():
    ranges = Ranges(3 * PAGE)
    assert [ranges.take(size) for size in (1, 2 * PAGE + 1, 2 * PAGE, 1)] == [0, None, PAGE, None]


def test_the_tightest_gap_is_reused_before_fresh_pages():
    ranges = Ranges(100 * PAGE)
    wide, _, tight, _ = (ranges.take(pages * PAGE) for pages in (4, 1, 2, 1))
    ranges.give(wide, 4 * PAGE)
    ranges.give(tight, 2 * PAGE)
    assert [ranges.take(2 * PAGE) for _ in range(4)] == [tight, wide, wide + 2 * PAGE, 8 * PAGE]


def test_a_freed_range_joins_both_its_neighbours():
    ranges = Ranges(4 * PAGE)
    left, middle, right, last = (ranges.take(PAGE) for _ in range(4))
    for start in (left, right, middle):
        ranges.give(start, PAGE)
    assert ranges.gaps == {0: 3 * PAGE}
    ranges.give(last, PAGE)
    assert (ranges.top, ranges.gaps) == (0, {})


@pytest.mark.parametrize("seed", range(20))
def test_any_use_agrees_with_a_map_of_pages(seed):
    rng, pages = random.Random(seed), bytearray(b"." * 64)
    ranges, taken = Ranges(len(pages) * PAGE), []

    def mark(start, size, before, after):
        first, count = start // PAGE, rounded(size) // PAGE
        assert start % PAGE == 0 and pages[first : first + count] == before * count
        pages[first : first + count] = after * count

    def gaps():
        return {run.start() * PAGE: run.end() * PAGE for run in re.finditer(rb"\.+(?=#)", pages)}

    for step in range(500):
        if taken and (step > 400 or rng.random() < 0.45):
            start, size = taken.pop(rng.randrange(len(taken)))
            ranges.give(start, size)
            mark(start, size, b"#", b".")
        elif step <= 400:
            size = rng.randint(1, rng.choice([2, 12]) * PAGE)
            fitting = [(end - start, start) for start, end in gaps().items() if end - start >= size]
            start = ranges.take(size)
            assert (start is None) == (b"." * (rounded(size) // PAGE) not in pages)
            assert not fitting or start == min(fitting)[1]
            if start is not None:
                mark(start, size, b".", b"#")
                taken.append((start, size))
        assert (ranges.top, ranges.gaps) == (len(pages.rstrip(b".")) * PAGE, gaps())
    assert ranges.take(len(pages) * PAGE) == 0
