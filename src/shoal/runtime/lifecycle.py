"""Starting and stopping Shoal in a program."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Mapping
from typing import Any

from shoal import linux
from shoal.client.embedded import EmbeddedCluster, search_path
from shoal.client.logs import LogPrinter
from shoal.client.session import greet
from shoal.model import ids
from shoal.model.messages.cluster import EmbeddedOptions, Program, Register
from shoal.model.resources import Resources
from shoal.runtime import current
from shoal.runtime.core import Runtime
from shoal.runtime.options import env_of
from shoal.runtime.targets import Scope
from shoal.wire.channel import Channel

# Ray's options that cannot change a result here.
_HARMLESS = {
    "include_dashboard",
    "dashboard_host",
    "dashboard_port",
    "configure_logging",
    "logging_level",
    "logging_format",
    "logging_config",
    "_node_ip_address",
    "_node_name",
    "_plasma_directory",
    "_driver_object_store_memory",
    "_metrics_export_port",
    "_redis_username",
    "_redis_password",
    "_redis_max_memory",
    "_enable_object_reconstruction",
    "_skip_env_hook",
}
_LAST_OUTPUT = 10.0  # how long shutting down waits for it


class Context:
    """What `init` gives. As a context manager, it shuts Shoal down at its end."""

    def __init__(self, runtime: Runtime, queue: str = "") -> None:
        self.address = runtime.session.address
        self.queue = queue
        self.address_info = {"address": self.address, "node_id": runtime.session.process[ids.NODE].hex()}
        self.dashboard_url: str | None = None

    def __getitem__(self, key: str) -> str:
        return self.address_info[key]

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *_: object) -> None:
        shutdown()

    def disconnect(self) -> None:
        shutdown()

    def __repr__(self) -> str:
        return f"Context(address={self.address!r}, queue={self.queue!r})"


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.cleanup: contextlib.ExitStack | None = None
        self.queue = ""


_states = [_State()]  # the last is this process's; a forked child leaves its parent's alone
os.register_at_fork(after_in_child=lambda: _states.append(_State()))


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    memory: float | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    object_store_memory: float | None = None,
    object_spilling_directory: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    queue: str | None = None,
    priority: int = 0,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    infeasible: str = "fail",
    ignore_reinit_error: bool = False,
    log_to_driver: bool | None = True,
    **ray_options: Any,
) -> Context:
    """Join the cluster at `address`, or start one for this program alone.

    The amounts, `labels` and `config` (the path of a TOML file of queues) describe the cluster to start. `queue` and
    `priority` place this program in it. With `infeasible="wait"`, a request that no node could hold waits instead of
    failing.
    """
    memory = ray_options.pop("_memory", memory)
    temp_dir = ray_options.pop("_temp_dir", None)
    for name, value in ray_options.items():
        if name not in _HARMLESS and value not in (None, False, {}):
            raise ValueError(f"Shoal does not support the option {name!r} of init().")
    if infeasible not in ("fail", "wait"):
        raise ValueError(f"infeasible must be 'fail' or 'wait', not {infeasible!r}.")
    for name, value, kind in (("queue", queue, str), ("namespace", namespace, str), ("priority", priority, int)):
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} must be of type {kind.__name__}, not {value!r}.")
    Resources.of(num_cpus or 0, memory or 0, num_gpus or 0, resources)
    if object_store_memory is not None and not 1 <= object_store_memory <= 2**44:
        raise ValueError(f"object_store_memory must be between 1 byte and 16 TiB, not {object_store_memory!r}.")
    options = EmbeddedOptions(
        os.getpid(),
        num_cpus=None if num_cpus is None else float(num_cpus),
        num_gpus=None if num_gpus is None else float(num_gpus),
        memory=None if memory is None else float(memory),
        resources={name: float(amount) for name, amount in resources.items()} if resources else None,
        labels={str(name): str(value) for name, value in labels.items()} if labels else None,
        object_store_memory=int(object_store_memory) if object_store_memory else None,
        config=os.fsencode(config) if config else None,
        temp_dir=os.fsencode(temp_dir) if temp_dir else None,
        spill_dir=os.fsencode(object_spilling_directory) if object_spilling_directory else None,
    )
    program = Program(
        os.fsencode(sys.executable),
        search_path(),
        os.getcwdb(),
        dict(os.environb),
        namespace or os.urandom(8).hex(),
        env_of(runtime_env, ()),
        wait_if_infeasible=infeasible == "wait",
    )

    state = _states[-1]
    with state.lock, contextlib.ExitStack() as cleanup:
        if current.runtime:
            if ignore_reinit_error:
                return Context(current.runtime, state.queue)
            raise RuntimeError("Shoal is already running. Call shutdown() first, or pass ignore_reinit_error=True.")
        linux.allow_many_files()
        if address in (None, "local"):
            cluster = EmbeddedCluster(options)
            cleanup.callback(cluster.stop)
            address = cluster.address
        elif options != EmbeddedOptions(options.program, temp_dir=options.temp_dir):
            raise ValueError("Amounts, labels and config describe a new cluster, so they cannot go with an address.")
        assert address
        runtime = _connect(address, program, log_to_driver is not False, cleanup)
        state.queue = runtime.session.ask(Register(program, queue, priority), str)
        state.cleanup = cleanup.pop_all()
        current.runtime = runtime
        return Context(runtime, state.queue)


def _connect(address: str, program: Program, logs: bool, cleanup: contextlib.ExitStack) -> Runtime:
    sock, welcome, arena = greet(address)
    channel = Channel(sock, blocking=True)
    cleanup.callback(channel.close)
    printer = LogPrinter(address, welcome.process[ids.APP], enabled=logs)
    runtime = Runtime(channel, welcome, arena, program.namespace, Scope(program.env_vars, 0), is_worker=False)
    runtime.start([])
    cleanup.callback(printer.join, _LAST_OUTPUT)
    cleanup.callback(runtime.close)
    return runtime


def start_if_needed() -> Runtime:
    init(ignore_reinit_error=True)
    assert current.runtime
    return current.runtime


def shutdown() -> None:
    """End this program's tasks and actors, and the cluster if it started one. Inside a worker, this does nothing."""
    state = _states[-1]
    with state.lock:
        if cleanup := state.cleanup:
            state.cleanup = None
            try:
                cleanup.close()
            finally:
                current.runtime = None


def is_initialized() -> bool:
    return current.runtime is not None


atexit.register(shutdown)
