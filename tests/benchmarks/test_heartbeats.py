"""That simulated agents are let in by a real head, and beat as it asks."""

from benchmarks import heartbeats


def test_every_agent_joins_beats_and_is_kept():
    result = heartbeats.measure(count=20, seconds=1.5)
    assert result.lost == 0
    assert result.beats >= 20  # a default head asks for one a second
    assert result.holding.head_memory > 0
