"""A long simulation shows how far it is."""

from itertools import count
from types import SimpleNamespace

import pytest

from shoal.cli import output
from shoal.cli.simulate import simulate


@pytest.mark.parametrize(("seconds_a_job", "shown"), [(0, []), (4, [3, 6])])
def test_a_log_gets_a_line_every_ten_seconds(tmp_path, monkeypatch, capsys, seconds_a_job, shown):
    (nodes := tmp_path / "nodes.csv").write_text("name,cpus,memory,gpus\nn,1,0,0\n")
    (jobs := tmp_path / "jobs.csv").write_text("name,submit,duration,cpus,memory,gpus\n" + "j,0,5,1,0,0\n" * 7)
    clock = count(step=seconds_a_job)
    monkeypatch.setattr(output, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    simulate.main(["--nodes", str(nodes), "--jobs", str(jobs), "--json"], standalone_mode=False)
    printed = capsys.readouterr()
    assert printed.err.splitlines() == [f"Simulating jobs: {done} of 7" for done in shown]
    assert "Simulating" not in printed.out
