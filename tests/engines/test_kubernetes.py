"""Pools on a real Kubernetes API server, under the role that `deploy` ships. No container runs."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest
from msgspec.structs import replace

from shoal.model import config
from tests.engines.daemons import daemon, until
from tests.engines.kubernetes_site import DEPLOY, Kubelet, kubernetes
from tests.engines.scenarios import Scenarios, returns_to_zero

TEMPLATE = str(DEPLOY / "kubernetes/node.yaml")


class Engine:
    user = None

    def __init__(self, site, kubelet):
        self.site, self.kubelet = site, kubelet
        self.environ = os.environ | {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
        self.pool = {"provider": "kubernetes", "kubernetes": {"template": TEMPLATE}}

    def pods(self):
        pods = [pod["metadata"] for pod in self.site.get("pods", "--selector=shoal-pool")["items"]]
        return {pod["name"].split("-", 2)[2]: pod["name"] for pod in pods if "deletionTimestamp" not in pod}

    def living(self):
        return list(self.pods())

    def listings(self):
        return json.dumps(self.site.get("pods,events"))

    def kill(self, node):
        self.kubelet.kill(self.pods()[node])


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with kubernetes(tmp_path_factory.mktemp("kubernetes")) as site, Kubelet(site, {"PATH": os.defpath}) as kubelet:
        yield Engine(site, kubelet)


class TestKubernetes(Scenarios):
    def test_a_pod_that_is_deleted_drains_and_takes_its_secret_with_it(self, head, engine):
        head.up()
        job, node = head.held("job")
        pod = engine.site.get("pod", engine.pods()[node])
        limits = {"cpu": "2", "memory": "536870912", "nvidia.com/gpu": "1"}
        assert pod["spec"]["containers"][0]["resources"]["limits"] == limits
        assert not pod["spec"].get("volumes")  # such as a service account's token
        assert len(engine.site.get("secrets")["items"]) >= 1
        engine.site.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")
        until(lambda: "Draining" in (engine.site.folder / f"{pod['metadata']['name']}.log").read_text())
        until(lambda: head.nodes("draining"))
        assert head.release("job", job) == 1
        returns_to_zero(head, engine)
        until(lambda: not engine.site.get("secrets")["items"])

    def test_why_quotes_the_api_server(self, head, engine):
        head.up(kubernetes=engine.pool["kubernetes"] | {"template": TEMPLATE + ".missing"})
        job = head.submit("true")
        until(lambda: "node.yaml.missing" in head.shoal("why", job))
        head.apply(kubernetes={"image": "shoal", "kubeconfig": str(engine.site.head)})
        until(lambda: 'violates PodSecurity "restricted' in head.shoal("why", job))
        head.apply(kubernetes=engine.pool["kubernetes"] | {"namespace": "default"})
        until(lambda: 'cannot list resource "pods"' in head.shoal("why", job))
        head.apply()
        head.shoal("wait", job)


def test_the_heads_role_allows_no_more_than_it_needs(engine):
    def can(*action):
        return engine.site.kubectl("auth", "can-i", "--as=system:serviceaccount:shoal:shoal-head", *action, check=False)

    assert can("create", "secrets") == "yes\n"
    denied = ("get", "secrets"), ("list", "secrets"), ("patch", "pods"), ("create", "pods", "--namespace=default")
    assert {can(*action)[:2] for action in denied} == {"no"}


def test_pods_are_listed_in_pages_and_again_when_a_page_has_expired(engine, monkeypatch):
    from shoal.providers import kubernetes as module

    [pool] = config.load(DEPLOY / "kubernetes/shoal.toml").pools
    settings = replace(pool.engine, template=TEMPLATE, kubeconfig=str(engine.site.head))
    provider, names = module.KubernetesProvider("paged", pool, settings), [f"cpu-{number}" for number in range(5)]
    monkeypatch.setattr(engine.kubelet, "paused", True)
    monkeypatch.setattr(module, "PAGE", 2)
    for name in names:
        provider.start(name, "ticket")
    call, pages = provider._call, []

    def expire_the_second_page(method, path, **query):
        pages.append(query["continue"])
        if len(pages) == 2:
            raise module.ApiError(410, "The provided continue parameter is too old")
        return call(method, path, **query)

    with monkeypatch.context() as patch:
        patch.setattr(provider, "_call", expire_the_second_page)
        assert {name: seen.state for name, seen in provider.nodes().items()} == dict.fromkeys(names, "queued")
    assert len(pages) == 5
    provider.stop([*names, "cpu-gone-already"])
    assert provider.nodes() == {}


def test_an_init_container_that_is_stuck_is_quoted_and_counts_against_the_start_timeout():
    from shoal.providers.kubernetes import sighting

    status = {
        "phase": "Pending",
        "initContainerStatuses": [{"name": "fetch", "state": {"waiting": {"reason": "ImagePullBackOff"}}}],
        "containerStatuses": [{"name": "agent", "state": {"waiting": {"reason": "PodInitializing"}}}],
    }
    seen = sighting({"metadata": {"name": "p"}, "spec": {"containers": [{"name": "agent"}]}, "status": status})
    assert (seen.state, seen.note) == ("running", "ImagePullBackOff")


def test_the_heads_pod_is_admitted_and_its_commands_and_probes_work(engine, tmp_path):
    pod = json.loads(until(lambda: engine.site.kubectl("get", "pod", "shoal-0", "--output=json", check=False)))["spec"]
    assert engine.site.get("persistentvolumeclaim", "state-shoal-0")
    (tmp_path / "shoal").write_text(f'#!/bin/sh\nexec {sys.executable} -m shoal "$@"\n')
    (tmp_path / "shoal").chmod(0o755)
    environ = engine.environ | {
        "PATH": f"{tmp_path}:{os.defpath}",
        "SHOAL_HOME": str(tmp_path / "state"),
        "HOME": str(tmp_path),
    }

    def succeeds(command):
        return subprocess.run(command, env=environ, capture_output=True).returncode == 0

    for _ in "first start", "restart":
        assert succeeds(pod["initContainers"][0]["command"])
        with contextlib.ExitStack() as stack:
            for container in pod["containers"]:
                command = [word.replace("/etc/shoal", str(DEPLOY / "kubernetes")) for word in container["command"]]
                stack.enter_context(daemon(tmp_path / "log", *command, env=environ))
            until(lambda: succeeds(pod["containers"][1]["readinessProbe"]["exec"]["command"]))
            socket.create_connection(("127.0.0.1", pod["containers"][0]["ports"][0]["containerPort"])).close()
