"""`shoal metrics`, read by Prometheus's own parser."""

import ssl
import stat
import subprocess

import httpx
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.browsing import Server
from shoal.cli.dashboard import metrics
from shoal.model.errors import ConfigError
from tests.runtime.support import eventually


def value(text, name, **labels):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    [found] = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
    return found


def test_they_follow_use_waits_and_preemptions(cluster, jobs):
    def scrape():
        return CliRunner().invoke(metrics, ["--address", cluster.address], catch_exceptions=False).output

    def growth(name, **labels):
        return value(after, name, **labels) - value(before, name, **labels)

    before = scrape()
    borrowers = [jobs.submit(["sleep", "600"], name="private-name", queue="vision", num_gpus=2) for _ in range(2)]
    eventually(lambda: all(jobs.show(id).state == "running" for id in borrowers))
    owed = jobs.submit(["sleep", "600"], queue="default", num_gpus=2)
    eventually(lambda: jobs.show(owed).state == "running")
    after = scrape()
    assert value(after, "shoal_head_up") == value(after, "shoal_nodes", state="up") == 1
    assert value(after, "shoal_node_used", node="gpu-01", resource="GPU") == 4
    levels = [
        value(after, f"shoal_queue_{x}", queue="vision", resource="GPU") for x in ("used", "guarantee", "maximum")
    ]
    assert levels == [2, 2, 4]
    assert value(after, "shoal_queue_waiting_leases", queue="vision") == 1
    assert growth("shoal_preemptions_total", queue="vision", kind="job") == 1
    assert growth("shoal_preemptions_total", queue="default", kind="job") == 0
    assert growth("shoal_wait_seconds_bucket", queue="default", kind="job", le="+Inf") == 1
    job = jobs.show(owed)
    waited = growth("shoal_wait_seconds_sum", queue="default", kind="job")
    assert 0 < waited <= job.started - job.submitted + 1e-6
    assert growth("shoal_scheduler_pass_seconds_count") > 0 and growth("shoal_scheduler_pass_seconds_sum") > 0
    assert "private-name" not in after


def test_a_scraper_needs_the_token_and_hears_when_the_head_is_away(cluster, tmp_path):
    token, pem = tmp_path / "token", tmp_path / "server.pem"
    making = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=shoal -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    options = "--listen", "0", "--token-file", str(token), "--tls-cert", str(pem), "--address", cluster.address
    with Server("metrics", *options) as server, httpx.Client(verify=ssl.create_default_context(cafile=pem)) as client:
        url = server.link()
        assert url.startswith("https://127.0.0.1:") and stat.S_IMODE(token.stat().st_mode) == 0o600
        assert client.get(url).status_code == client.get(url, headers={"Authorization": "Bearer x"}).status_code == 401
        client.headers["Authorization"] = f"Bearer {token.read_text()}"
        assert value(client.get(url).text, "shoal_head_up") == 1
        cluster.kill_head()
        try:
            assert value(client.get(url).text, "shoal_head_up") == 0
        finally:
            cluster.restart_head()
        eventually(lambda: value(client.get(url).text, "shoal_head_up"))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--listen 0", "either --token-file"),
        ("--listen :0 --token-file unused", "in the clear"),
        ("--listen localhost --public", "needs a port"),
        ("--public", "go with --listen"),
    ],
)
def test_nothing_is_served_openly_by_accident(options, complaint):
    result = CliRunner().invoke(metrics, options.split())
    assert result.exit_code == 2 and complaint in result.output


@pytest.mark.parametrize(("text", "mode", "complaint"), [("x" * 32, 0o644, "Every account"), ("\n", 0o600, "at least")])
def test_a_weak_token_is_refused(cluster, tmp_path, text, mode, complaint):
    token = tmp_path / "token"
    token.write_text(text)
    token.chmod(mode)
    result = CliRunner().invoke(metrics, ["--listen", "0", "--token-file", str(token), "--address", cluster.address])
    assert isinstance(result.exception, ConfigError) and complaint in str(result.exception)
