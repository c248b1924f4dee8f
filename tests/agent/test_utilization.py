"""Reporting how busy the cards are and what ails the driver, with a mock of NVML."""

import pynvml

from shoal.agent.machine import nvml
from shoal.agent.machine.utilization import Meter
from shoal.model.messages.devices import CardUse
from tests.agent.driver import GIB, Card, named, supported


def test_use_is_averaged_and_reported_only_when_it_has_changed(install):
    card, silent = Card(named("a"), utilization=90, memory_used=GIB), Card(named("b"), memory=None)
    install([card, silent])
    meter = Meter(pynvml, {0: card, 1: silent})

    def reports(*percents):
        return [uses[0].utilization for card.utilization in percents if (uses := meter.sample())]

    assert meter.sample() == {0: CardUse(90, GIB), 1: CardUse(None, None)}
    assert reports(*[91, 89, 92, 90, 93] * 3) == []
    assert reports(100, 100, 0, 100, 0) == [60]
    assert reports(*[6] * 5, *[4] * 5) == [6, 4]  # a small step, but from busy to idle
    meter.reset()
    assert reports(4) == [4]


def test_a_driver_that_fails_is_told_from_none(install, monkeypatch):
    seen = install([Card(named("a")), Card(named("b"), hidden=True)])
    assert (nvml.driver_state(), seen.open) == (("550.54", ""), 0)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: supported(None, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert "mismatch" in nvml.driver_state()[1]
