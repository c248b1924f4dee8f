"""These tests start real engines, so they are collected only under `isolated`, as `make test-engines` runs them."""

import os

import pytest

collect_ignore_glob = [] if os.environ.get("SHOAL_ISOLATED") else ["*"]


def pytest_itemcollected(item):
    """Longer than `PATIENCE`, so that the wait which fails is the one that is reported."""
    item.add_marker(pytest.mark.timeout(900))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """An engine that is missing must not pass for one that works."""
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"No test of an engine may be skipped: {report.longrepr}"
    return report
