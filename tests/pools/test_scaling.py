"""A real head and real agents, with three small scripts in place of Slurm's commands."""

import contextlib
import os
import sqlite3
import sys
import tempfile
from pathlib import Path

import msgspec
import psutil
import pytest

import shoal
from shoal.client.jobs import JobClient
from shoal.client.queries import ClusterClient
from shoal.client.visit import visit
from shoal.exceptions import AccessError
from shoal.head.scaling.farewell import give_back_without_head
from shoal.model.jobs import JobState
from shoal.model.messages.cluster import ListNodes, NodeInfo
from shoal.model.messages.pools import ListPools, PoolInfo
from shoal.model.messages.services import CreateToken, GetConfig, HeadStarted
from shoal.model.pools import Ticket
from shoal.model.tokens import Token
from shoal.testing import Cluster
from shoal.util.pacing import capacity
from shoal.wire.enrolment import enrol
from tests.runtime.support import eventually

CONFIG = """
[[pool]]
name = "p"
provider = "slurm"
node = {{cpus = 1, memory = "1GiB"}}
min = 1
max = 1
poll_interval = 0.1
slurm.logs = "{folder}"
"""
# A job is a file that holds its script. It stays queued until the test runs that.
COMMANDS = {
    "sbatch": 'cat > {0}/new; mv {0}/new {0}/jobs/"${{1#*=}}"; while [ -e {0}/hang ]; do sleep 0.1; done',
    "squeue": 'for job in $(ls {0}/jobs); do echo "$job|$job|PENDING|UNLIMITED|UNLIMITED|Priority"; done',
    "scancel": 'shift; cd {0}/jobs; rm "$@"',
}


class Site:
    def __init__(self, folder):
        self.folder = folder

    def jobs(self):
        return sorted((self.folder / "jobs").iterdir())

    def ticket(self):
        eventually(self.jobs)
        return msgspec.json.decode(self.jobs()[0].read_text().split("'")[1], type=Ticket)

    @contextlib.contextmanager
    def running(self):
        """Gives the node's home."""
        self.ticket()
        with tempfile.TemporaryDirectory() as folder:
            node = psutil.Popen(["sh", self.jobs()[0]], env=os.environ | {"TMPDIR": folder})
            try:
                eventually(lambda: list(Path(folder).glob("shoal-node-*/agent")))
                yield str(next(Path(folder).glob("shoal-node-*")))
                node.wait(60)
                assert not os.listdir(folder)
            finally:
                node.poll() is None and node.kill()


@pytest.fixture
def site(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    for name, script in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script.format(tmp_path)}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "shoal.toml").write_text(CONFIG.format(folder=tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return Site(tmp_path)


def ask(address, message, kind):
    with visit(address) as session:
        return session.ask(message, kind, head=True)


def nodes(cluster):
    return {node.name: node.state for node in ask(cluster.address, ListPools(), list[PoolInfo])[0].nodes}


def test_a_start_that_a_crash_cut_short_is_found_again_and_its_ticket_is_good_once_for_one_name(site):
    (site.folder / "hang").touch()
    with Cluster(site.folder / "shoal.toml") as cluster:
        ticket = site.ticket()
        name, token = ticket.spec.name, Token.parse(ticket.token)
        assert nodes(cluster) == {name: "requested"}  # the head answers while its engine hangs
        cluster.kill_head()
        (site.folder / "hang").unlink()
        cluster.restart_head()
        eventually(lambda: nodes(cluster) == {name: "queued"})
        shoal.init(cluster.address)
        assert (shoal.cluster_resources(), capacity({"num_cpus": 0.25})) == ({}, 4)
        shoal.shutdown()
        ordinary = Token.parse(ask(cluster.address, CreateToken(60, None), HeadStarted).token)
        for wrong in (token, "another"), (ordinary, name):
            with pytest.raises(AccessError):
                enrol(ticket.head, *wrong)
        assert enrol(ticket.head, token, name).key
        with pytest.raises(AccessError, match="has been used"):
            enrol(ticket.head, token, name)
        assert len(site.jobs()) == 1


def test_what_a_crashed_head_has_left_is_given_back_once_its_engine_answers(site):
    with Cluster(site.folder / "shoal.toml") as cluster:
        site.ticket()
        cluster.kill_head()
        squeue = site.folder / "squeue"
        working, broken = squeue.read_text(), "#!/bin/sh\necho Unable to contact slurm controller >&2; exit 1"
        squeue.write_text(broken)
        [left] = give_back_without_head(cluster._home)
        assert left == "Pool p may still have nodes: Unable to contact slurm controller." and site.jobs()
        squeue.write_text(working)
        assert give_back_without_head(cluster._home) == [] == site.jobs()
        squeue.write_text(broken)  # it is not asked again
        assert give_back_without_head(cluster._home) == []


def test_a_job_is_not_lost_when_the_engine_reports_its_nodes_end_before_the_connection_closes(site):
    with Cluster(site.folder / "shoal.toml") as cluster, JobClient(cluster.address) as jobs:
        name, ran, go = site.ticket().spec.name, site.folder / "ran", site.folder / "go"
        with site.running():
            job = jobs.submit(["sh", "-c", f"touch {ran}; until [ -e {go} ]; do sleep 0.1; done"])
            eventually(lambda: ran.exists() and nodes(cluster)[name] == "up")
            squeue = site.folder / "squeue"
            (new := site.folder / "new squeue").write_text(squeue.read_text().replace("PENDING", "NODE_FAIL"))
            new.chmod(0o755)
            new.replace(squeue)
            eventually(lambda: nodes(cluster).get(name) != "up")
            assert nodes(cluster)[name] == "draining"
            go.touch()
            assert jobs.wait(job).state is JobState.SUCCEEDED


def test_a_node_acts_only_for_those_whose_work_it_has_and_leaves_nothing_behind(site):
    with (
        Cluster(site.folder / "shoal.toml") as cluster,
        ClusterClient(cluster.address) as client,
        JobClient(cluster.address) as jobs,
    ):
        name = site.ticket().spec.name
        with site.running() as home:
            with pytest.raises(AccessError, match="may not speak for"):
                ask(home, ListNodes(), list[NodeInfo])
            code = "import shoal; print('x' * 100_000, shoal.get(shoal.remote(abs).remote(-7)))"
            job = jobs.submit([sys.executable, "-c", code])
            assert jobs.wait(job).state is JobState.SUCCEEDED
            for message in CreateToken(60, None), GetConfig():
                with pytest.raises(AccessError):
                    ask(home, message, object)
            client.drain(name)
        eventually(lambda: name not in nodes(cluster))
        assert client.nodes() == []
        assert "x" * 100_000 + " 7" in jobs.output(job)
        with contextlib.closing(sqlite3.connect(cluster._home.file("head.db"))) as db:
            query = "SELECT CAST(key AS TEXT) FROM records UNION SELECT name FROM enrolled"
            db.text_factory = bytes
            assert (name.encode(),) not in db.execute(query).fetchall()
        with visit(cluster.address) as session:
            assert session.revoked.ranges() == [(2, 3)]
