"""`shoal up`, `join` and `down`, and the two services in the foreground."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shoal.cli.output import FILE, note, say

if TYPE_CHECKING:
    from shoal.model.messages.services import HeadStarted, NodeOptions

Command = Callable[..., None]

_CONFIG = click.option("--config", type=FILE, help="The queues, as a TOML file.")
_LISTEN = click.option("--listen", metavar="HOST:PORT", help="Let other machines join here. Without it, none can.")


def _pairs(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if wrong := [text for text in given if "=" not in text]:
        raise click.BadParameter(f"write {option.metavar}, not {wrong[0]!r}.")
    return dict(text.split("=", 1) for text in given)


def _describes_a_node(command: Command) -> Command:
    """Gives the command `name` and `node`."""

    @click.option("--name", help="The node's name. [default: the host's]")
    @click.option("--cpus", type=float, help="Offer this many CPUs. [default: all]")
    @click.option("--gpus", type=int, help="Offer this many GPUs. [default: all]")
    @click.option("--memory", metavar="SIZE", help="Offer this much memory, such as 64GiB. [default: all]")
    @click.option("--resource", multiple=True, metavar="NAME=AMOUNT", callback=_pairs, help="Offer a custom resource.")
    @click.option("--label", multiple=True, metavar="NAME=VALUE", callback=_pairs, help="Label the node.")
    @click.option("--rack", default="", help="The node's rack.")
    @click.option("--partition", default="", help="The node's partition.")
    @click.option("--devices", type=FILE, help="Declare the devices, as a JSON file, instead of finding them.")
    @click.option("--object-store-memory", "store", metavar="SIZE", help="[default: 30% of memory]")
    @click.option("--spill-dir", type=FILE, help="Where a full object store spills. [default: the temporary folder]")
    @click.option("--gateway", is_flag=True, help="Let programs here use the cluster, but run no work here.")
    @functools.wraps(command)
    def with_node(name: str | None, gateway: bool, **given: Any) -> None:
        import msgspec

        from shoal.model.errors import ConfigError
        from shoal.model.files import read_bytes
        from shoal.model.messages.services import node_options
        from shoal.model.units import parse_number, parse_size

        memory, store, devices = given.pop("memory"), given.pop("store"), given.pop("devices")
        try:
            node = node_options(
                num_cpus=given.pop("cpus"),
                num_gpus=given.pop("gpus"),
                memory=parse_size(memory) if memory else None,
                resources={name: parse_number(amount) for name, amount in given.pop("resource").items()},
                labels=given.pop("label"),
                rack=given.pop("rack"),
                partition=given.pop("partition"),
                devices=msgspec.json.decode(read_bytes(devices, 2**20)) if devices else None,
                object_store_memory=parse_size(store) if store else None,
                spill_dir=given.pop("spill_dir"),
            )
        except ValueError as error:
            raise ConfigError(str(error)) from None
        command(name=name or os.uname().nodename, node=None if gateway else node, **given)

    return with_node


def say_join_line(started: "HeadStarted") -> None:
    from shoal.wire import tcp

    if started.listen is None:
        return say("No other machine can join. To let them, start it with --listen HOST:PORT.")
    host, port = tcp.split_address(started.listen)
    address = tcp.join_address(os.uname().nodename if tcp.is_wildcard(host) else host, port)
    say("To add a machine, run this on it:")
    say()
    say(f"  shoal join {address} --token {started.token}")


@click.command()
@_CONFIG
@_LISTEN
@_describes_a_node
def up(config: Path | None, listen: str | None, name: str, node: "NodeOptions | None") -> None:
    """Start a cluster, with this machine as its head and first node.

    \b
    Examples:
      shoal up
      shoal up --config queues.toml --listen 10.0.0.5:7460
    """
    from shoal.client import services
    from shoal.model.homes import own_home
    from shoal.model.messages.services import Membership

    home = own_home()
    head, started = services.start_head(home, config, listen)
    try:
        services.enrol(home, Membership(head=home.head, name=name, listen=started.listen, node=node), started.token)
        services.start_agent(home)
    except BaseException:
        head.stop()
        raise
    say(f"The cluster is up. Its state and logs are in {home.path}.")
    say_join_line(started)


@click.command()
@click.argument("head", metavar="HOST:PORT")
@click.option("--token", envvar="SHOAL_TOKEN", required=True, help="As `shoal up` printed it. [or SHOAL_TOKEN]")
@click.option("--host", help="Where other nodes reach this one. [default: its address on the way to the head]")
@click.option("--no-start", is_flag=True, help="Only get the credentials, for `shoal agent` to use.")
@_describes_a_node
def join(head: str, token: str, host: str | None, no_start: bool, name: str, node: "NodeOptions | None") -> None:
    """Make this machine a node of a cluster.

    \b
    Example:
      shoal join 10.0.0.5:7460 --token TOKEN --rack r2
    """
    from shoal.client import services
    from shoal.model.homes import own_home
    from shoal.model.messages.services import Membership

    home = own_home()
    services.enrol(home, Membership(head=head, name=name, host=host, node=node), token)
    if no_start:
        return say(f"{name} may now join {head}. Start it with `shoal agent`.")
    services.start_agent(home)
    say(f"{name} has joined {head}.")


@click.command()
def down() -> None:
    """On the head's machine, stop the whole cluster. On another, stop that node."""
    from shoal.client import services
    from shoal.model.homes import own_home

    stopped = services.stop(own_home())
    if not stopped:
        return note(f"Nothing is running in {own_home().path}.")
    say("The cluster has stopped." if "head" in stopped else "This node has stopped.")


@click.command()
@_CONFIG
@_LISTEN
def head(config: Path | None, listen: str | None) -> None:
    """Run the head in the foreground, as for systemd. `shoal up` once beforehand makes this machine a node too."""
    from shoal.client.services import head_options
    from shoal.head.main import start
    from shoal.model.homes import own_home
    from shoal.wire.service import serve

    def on_ready(started: Any) -> None:
        if os.isatty(1):  # and not a log
            say_join_line(started)

    serve("head", start, head_options(own_home(), config, listen), on_ready)


@click.command()
def agent() -> None:
    """Run this machine's agent in the foreground, as for systemd. The machine must have joined a cluster."""
    from shoal.agent.main import start
    from shoal.model.homes import own_home
    from shoal.model.messages.services import AgentOptions
    from shoal.wire.service import serve

    serve("agent", start, AgentOptions(os.fsencode(own_home().path), patient=True), lambda node: None)


commands = [up, join, down, head, agent]
