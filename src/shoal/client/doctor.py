"""`shoal doctor`: what can be seen from this machine, even with nothing running, and then what the head finds."""

from collections.abc import Iterator

from shoal.client import services
from shoal.client.discovery import answers
from shoal.client.queries import ClusterClient
from shoal.model.errors import AccessError, ShoalError
from shoal.model.homes import Home, own_home
from shoal.model.messages.health import Finding
from shoal.model.text import counted


def diagnose(address: str | None = None) -> list[Finding]:
    """This machine's own services are looked at only if no other cluster is named."""
    findings = [] if address else list(_services(own_home()))
    try:
        with ClusterClient(address, patience=1) as cluster:
            nodes = cluster.nodes()
            findings.append(Finding("ok", "head", f"It answers, and knows {counted(len(nodes), 'node')}."))
            try:
                findings += cluster.doctor()
            except AccessError as error:
                findings.append(Finding("warning", "cluster", str(error), "Ask one to run `shoal doctor`."))
    except ShoalError as error:
        findings.append(Finding("error", "head", str(error)))
    return findings


def _services(home: Home) -> Iterator[Finding]:
    if not (membership := services.membership(home)):
        return
    for service in services.SERVICES if membership.head.startswith("/") else ("agent",):
        log = home.file(f"{service}.log")
        if not (pid := services.running(home, service)):
            yield Finding(
                "error", "services", f"The {service} is not running.", f"`shoal up` starts it. Its log is {log}."
            )
        elif service == "agent" and not answers(home.agent):
            advice = f"Check that the head at {membership.head} is up and has the same version. The log is {log}."
            yield Finding("error", "services", "The agent is running, but has not joined.", advice)
        else:
            yield Finding("ok", "services", f"The {service} is running here, as process {pid}.")
