import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.model.config import Config, from_dict
from shoal.model.nodes import Gpu, NodeSpec
from shoal.model.resources import UNIT, Resources
from shoal.simulator import Job, Outcome, replay, summarize, write_schedule

HALVES = from_dict({"scheduler": {"preempt_grace": 10}, "queue": [{"name": "a"}, {"name": "b"}]})


def cluster(count=1, gpus=2):
    cards = tuple(Gpu(index, str(index)) for index in range(gpus))
    return [NodeSpec(f"n{index}", Resources.of(gpus=gpus), cards) for index in range(count)]


def job(name, submit, duration, gpus=1, nodes=1, **options):
    return Job(name, submit, duration, (Resources.of(gpus=gpus),) * nodes, **options)


def history(nodes, jobs, config=None):
    results = replay(nodes, jobs, config or Config(), check=True)
    return {r.job.name: [(attempt.start, attempt.end, attempt.outcome) for attempt in r.attempts] for r in results}


def test_a_job_starts_the_moment_that_room_is_free():
    jobs = [job("late", 150, 0, 2), job("first", 0, 100, 2), job("second", 10, 50, 2)]
    assert history(cluster(), jobs) == {
        "first": [(0, 100, "completed")],
        "second": [(100, 150, "completed")],
        "late": [(150, 150, "completed")],
    }


BORROWING = [job("old", 0, 1000, queue="a"), job("new", 50, 1000, queue="a"), job("owner", 100, 200, queue="b")]


def test_borrowed_room_comes_back_after_the_grace_and_the_loser_starts_again():
    assert history(cluster(), BORROWING, HALVES) == {
        "old": [(0, 1000, "completed")],
        "new": [(50, 110, "preempted"), (310, 1310, "completed")],
        "owner": [(110, 310, "completed")],
    }


def test_the_report_adds_up():
    report = summarize(replay(cluster(), BORROWING, HALVES), cluster(), HALVES)
    a, b = report.queues
    assert (report.start, report.end, report.main_resource, report.capacity["gpus"]) == (0, 1310, "gpus", 2)
    assert (a.jobs, a.preemptions, a.guarantee["gpus"], a.wait.median, a.wait.p95) == (2, 1, 1, 100, 200)
    assert (a.lost_hours["gpus"], a.mean_use["gpus"]) == pytest.approx((60 / 3600, 2060 / 1310))
    assert (b.wait.mean, b.lost_hours["gpus"]) == (10, 0)
    assert (report.total.outcomes, report.unfinished) == ({Outcome.COMPLETED: 3}, [])


def test_a_preempted_gang_ends_on_every_node():
    jobs = [job("gang", 0, 500, 2, nodes=2, queue="a"), job("owner", 100, 50, 2, queue="b")]
    assert history(cluster(2), jobs, HALVES)["gang"] == [(0, 110, "preempted"), (160, 660, "completed")]


def test_limits_on_running_and_on_waiting():
    jobs = [
        job("long", 0, 500, time_limit=100),
        job("exact", 0, 100, time_limit=100),
        job("impatient", 1, 10, max_wait=20),
        job("huge", 2, 10, gpus=3),
    ]
    assert history(cluster(), jobs) == {
        "long": [(0, 100, "time_limit")],
        "exact": [(0, 100, "completed")],
        "impatient": [(None, 21, "gave_up")],
        "huge": [(None, 2, "refused")],
    }


def test_a_job_that_can_never_start_ends_the_replay_with_a_reason():
    config = from_dict({"queue": [{"name": "default", "max_running_applications": 0}]})
    (result,) = replay(cluster(), [job("j", 0, 1)], config)
    assert result.attempts[0].outcome is Outcome.STUCK
    assert "default" in result.attempts[0].reason


def test_access_is_checked_as_far_as_the_workload_says_who_submits():
    config = from_dict({"queue": [{"name": "team", "groups": ["g"]}, {"name": "own", "users": ["ana"]}]})
    jobs = [
        job("no groups", 0, 1, queue="team", user="ben"),
        job("no user", 0, 1, queue="own"),
        job("wrong group", 0, 1, queue="team", groups=("h",)),
        job("wrong user", 0, 1, queue="own", user="ben"),
    ]
    outcomes = [attempts[0][2] for attempts in history(cluster(), jobs, config).values()]
    assert outcomes == ["completed", "completed", "refused", "refused"]


def test_the_schedule_has_a_row_for_each_attempt_and_node(tmp_path):
    results = replay(cluster(2), [job("=gang()", 0.5, 100, 2, nodes=2), job("huge", 1, 1, 8)], Config())
    write_schedule(results, tmp_path / "schedule.csv")
    header, *rows = csv.reader((tmp_path / "schedule.csv").read_text().splitlines())
    assert header == ["name", "node", "start", "end", "gpu_ids", "outcome"]
    assert sorted(rows) == [
        ["'=gang()", "n0", "0.5", "100.5", "0 1", "completed"],
        ["'=gang()", "n1", "0.5", "100.5", "0 1", "completed"],
        ["huge", "", "", "", "", "refused"],
    ]


any_job = st.builds(
    job,
    st.just("j"),
    st.integers(0, 200),
    st.integers(0, 200),
    st.sampled_from([0.25, 0.5, 1, 2]),
    st.integers(1, 3),
    queue=st.sampled_from("ab"),
    user=st.sampled_from("xy"),
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(any_job, min_size=1, max_size=15))
def test_every_job_runs_in_full_once_and_no_card_is_overfilled(jobs):
    results = replay(cluster(3), jobs, HALVES, check=True)
    runs = [attempt for result in results for attempt in result.attempts]
    for result in results:
        *lost, last = result.attempts
        assert {attempt.outcome for attempt in lost} <= {Outcome.PREEMPTED}
        assert (last.outcome, last.end - last.start) == (Outcome.COMPLETED, result.job.duration)
        assert result.attempts[0].start >= result.job.submit
        assert len({lease.node for lease in last.leases}) == len(result.job.bundles)
    for moment in {run.start for run in runs}:
        cards = {}
        for lease in (lease for run in runs if run.start <= moment < run.end for lease in run.leases):
            for card in lease.gpus:
                cards[lease.node, card] = cards.get((lease.node, card), 0) + min(lease.resources.gpus, UNIT)
        assert max(cards.values(), default=0) <= UNIT
