"""`shoal nodes`, `drain`, `resume`, `remove` and `token`."""

import time
from typing import Literal

import click

from shoal.cli.asking import ask_head
from shoal.cli.cluster import say_join_line
from shoal.cli.output import amount, print_json, print_table, say

_JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command()
@_JSON
def nodes(as_json: bool) -> None:
    """List the nodes, with what is in use on each."""
    from shoal.model.messages.cluster import ListNodes, NodeInfo

    found = [
        (node, node.spec.resources.amounts(), node.available.amounts())
        for node in ask_head(ListNodes(), list[NodeInfo])
    ]
    if as_json:
        fields = "name", "rack", "partition", "labels", "accounts"
        return print_json(
            [
                {field: getattr(node.spec, field) for field in fields}
                | {"id": node.id.hex(), "state": node.state, "resources": has, "available": free}
                for node, has, free in found
            ]
        )
    rows = []
    for node, has, free in found:
        cells = []
        for name, unit in (("CPU", 1), ("GPU", 1), ("memory", 2**30)):
            used = "-" if node.state == "away" else amount((has.get(name, 0) - free.get(name, 0)) / unit)
            cells.append(f"{used}/{amount(has.get(name, 0) / unit)}")
        accounts = "any" if node.spec.accounts is None else ", ".join(node.spec.accounts)
        rows.append([node.spec.name, node.state, *cells, node.spec.rack, node.spec.partition, accounts])
    print_table(["Node", "State", "CPUs", "GPUs", "GiB", "Rack", "Partition", "Accounts"], rows, left=(0, 1, 5, 6, 7))


def _change(change: Literal["drain", "resume", "remove"], help: str, done: str) -> click.Command:
    @click.command(change, help=help)
    @click.argument("node")
    def command(node: str) -> None:
        from shoal.model.messages.services import ChangeNode

        ask_head(ChangeNode(node, change), type(None))
        say(f"{node} {done}.")

    return command


@click.group()
def token() -> None:
    """Make, list and revoke the tokens that let machines join."""


@token.command()
@click.option("--lifetime", default="24h", show_default=True, help="How long it can be used to join.")
@click.option("--account", multiple=True, help="Limit its nodes to these accounts. [default: all that you may act as]")
def create(lifetime: str, account: tuple[str, ...]) -> None:
    """Make a token, and print the line that joins with it."""
    from shoal.model.messages.services import CreateToken, HeadStarted
    from shoal.model.units import parse_duration

    try:
        seconds = parse_duration(lifetime)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--lifetime") from None
    say_join_line(ask_head(CreateToken(seconds, account or None), HeadStarted))


@token.command("list")
@_JSON
def list_(as_json: bool) -> None:
    """List the tokens that can still be used. Their secrets are not kept."""
    from shoal.model.messages.services import ListTokens, TokenInfo

    tokens = ask_head(ListTokens(), list[TokenInfo])
    if as_json:
        return print_json(tokens)
    rows = [
        [
            each.id,
            each.issuer,
            "any" if each.accounts is None else ", ".join(each.accounts),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each.expires)),
        ]
        for each in tokens
    ]
    print_table(["Token", "Issuer", "Accounts", "Expires"], rows, left=range(4))


@token.command()
@click.argument("id")
def revoke(id: str) -> None:
    """Stop a token from letting in more machines. `shoal remove` expels one that has joined."""
    from shoal.model.messages.services import RevokeToken

    id = id.partition(".")[0]
    ask_head(RevokeToken(id), type(None))
    say(f"Token {id} is revoked.")


commands = [
    nodes,
    _change("drain", "Start nothing new on a node, and let its work finish.", "is draining"),
    _change("resume", "Use a drained node again.", "takes work again"),
    _change("remove", "Stop a node, forget it and revoke its credentials.", "has been removed"),
    token,
]
