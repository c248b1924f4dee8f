"""`shoal pools`."""

import time
from collections import Counter

import click

from shoal.cli.asking import ADDRESS, JSON, ask_head
from shoal.cli.output import note, print_json, print_table, say


@click.command()
@click.option("--nodes", "by_node", is_flag=True, help="List each node, with what its engine says of it.")
@JSON
@ADDRESS
def pools(by_node: bool, as_json: bool) -> None:
    """List the pools of nodes from Slurm, Kubernetes or Ray.

    \b
    Examples:
      shoal pools
      shoal pools --nodes
    """
    from shoal.model.messages.pools import ListPools, PoolInfo
    from shoal.model.resources import describe
    from shoal.model.units import format_duration

    def span(start: float, end: float) -> str:
        return format_duration(max(0, round(end - start)))

    found, now = ask_head(ListPools(), list[PoolInfo]), time.time()
    if as_json:
        return print_json(found)
    if not found:
        return note("This cluster has no pools. Declare one with [[pool]] in its configuration.")
    rows = []
    if by_node:
        for node in (node for pool in found for node in pool.nodes):
            left = span(now, node.ends) if node.ends else ""
            rows.append([node.name, node.state, span(node.since, now), left, node.handle, node.note])
        print_table(["Node", "State", "For", "Time left", "Known as", "Note"], rows, left=(0, 1, 4, 5))
    else:
        for pool in found:
            states = Counter(node.state for node in pool.nodes)
            coming = states["requested"] + states["queued"] + states["starting"]
            counts = states["up"], coming, len(pool.nodes) - states["up"] - coming, pool.min, pool.max
            size = ", ".join(describe(name, amount) for name, amount in pool.node.items())
            rows.append([pool.name, pool.provider, *(f"{count:,}" for count in counts), size])
        print_table(["Pool", "Provider", "Up", "Coming", "Leaving", "Min", "Max", "Each node"], rows, left=(0, 1, 7))
    for pool in found:
        if pool.refusal:
            again = f" (next try in {span(now, pool.retry_at)})" if pool.retry_at else ""
            say(f"{pool.name}: {pool.refusal}{again}")


commands = [pools]
