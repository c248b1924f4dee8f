"""`shoal config`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from shoal.cli.asking import ask_head
from shoal.cli.output import FILE, amount, check_output, note, print_json, print_table, say, tree_name
from shoal.model.text import counted

if TYPE_CHECKING:
    from shoal.model.config import Config, Queue, Share


@click.group("config")
def group() -> None:
    """Check, reload and convert the queues' configuration."""


@group.command()
@click.argument("file", type=FILE)
@click.option("--nodes", type=FILE, help="Show the shares as amounts of these nodes (CSV).")
@click.option("--json", "as_json", is_flag=True, help="Print the queues as JSON.")
def check(file: Path, nodes: Path | None, as_json: bool) -> None:
    """Find mistakes in a TOML file, and show its queues.

    \b
    Examples:
      shoal config check queues.toml
      shoal config check queues.toml --nodes nodes.csv
    """
    from shoal.model.config import DEFAULT_PARTITION, load

    config = load(file)
    partitions = dict.fromkeys([DEFAULT_PARTITION, *(name for queue in config.queues for name in queue.capacity)])
    shares = _resolved(config, nodes) if nodes else {name: _written(config, name) for name in partitions}
    if as_json:
        print_json({"queues": [_as_json(queue, shares) for queue in config.queues]})
        return
    say(f"{file} is valid: {counted(len(config.queues), 'queue')}.")
    for place, (partition, claims) in enumerate(shares.items()):
        say()
        if partition:
            say(f"Partition {partition} ({'exclusive' if config.is_exclusive(partition) else 'shared'})")
        rows = [
            [tree_name(name), _words(guarantee) or "none", _words(most), "" if place else _rules(config.by_name[name])]
            for name, (guarantee, most) in claims.items()
        ]
        columns = 4 if any(row[3] for row in rows) else 3
        print_table(["Queue", "Guarantee", "Max", "Rules"][:columns], (row[:columns] for row in rows), left=range(4))


@group.command()
def reload() -> None:
    """Have the running head read its file again. A mistake changes nothing."""
    from shoal.model.messages.services import Reload

    say(f"Reloaded {ask_head(Reload(), str)}.")


@group.command("import", short_help="Convert Hadoop's capacity-scheduler.xml.")
@click.argument("file", type=FILE)
@click.option("--out", "-o", type=FILE, help="Write the TOML here, not to standard output.")
def import_(file: Path, out: Path | None) -> None:
    """Convert Hadoop's capacity-scheduler.xml, and list the keys left behind.

    \b
    Example:
      shoal config import capacity-scheduler.xml --out queues.toml
    """
    from shoal.model.config_yarn import convert

    check_output(out, file)
    imported = convert(file)
    if out:
        out.write_text(imported.toml, encoding="utf-8")
        say(f"Wrote {out}.")
    else:
        sys.stdout.buffer.write(imported.toml.encode())
        if sys.stdout.isatty():  # its comments have said the rest
            return
    for text in imported.notes:
        note(text)
    if imported.skipped:
        print(f"{counted(len(imported.skipped), 'key')} not carried over:", file=sys.stderr)
        print(*(f"  {entry}" for entry in imported.skipped), sep="\n", file=sys.stderr)


# By queue, its guarantee and its maximum in one partition.
Claims = dict[str, tuple[dict[str, "Share"], dict[str, "Share"]]]


def _written(config: "Config", partition: str) -> Claims:
    from shoal.model.config import Capacity

    claims = {q.name: q.capacity.get(partition, Capacity()) for q in config.queues if q.may_use(partition)}
    return {name: (claim.guarantee, claim.max) for name, claim in claims.items()}


def _resolved(config: "Config", nodes: Path) -> dict[str, Claims]:
    from shoal.model.config import Share
    from shoal.simulator import read_nodes
    from shoal.simulator.report import partition_totals

    def shares(amounts: dict[str, int]) -> dict[str, Share]:
        return {resource: Share("absolute", value) for resource, value in amounts.items()}

    resolved = {}
    for partition, total in partition_totals(read_nodes(nodes, note)).items():
        limits = config.resolve(total, partition)
        names = [queue.name for queue in config.queues if queue.may_use(partition)]
        resolved[partition] = {name: (shares(limits[name].guarantee), shares(limits[name].max)) for name in names}
    return resolved


def _values(shares: dict[str, "Share"]) -> dict[str, float | str]:
    """As the file would spell them, with memory in bytes."""
    from shoal.model.config_reader import RESOURCE_KEYS
    from shoal.model.resources import UNIT

    def value(resource: str, share: "Share") -> float | str:
        if share.kind == "absolute":
            return share.value if resource == "memory" else share.value / UNIT
        return f"{share.value:g}{'%' if share.kind == 'percent' else 'w'}"

    keys = {ours: key for key, ours in RESOURCE_KEYS.items()}
    return {keys.get(resource, resource): value(resource, share) for resource, share in shares.items()}


def _as_json(queue: "Queue", shares: dict[str, Claims]) -> dict[str, object]:
    from msgspec.structs import asdict

    claims = {partition: claims[queue.name] for partition, claims in shares.items() if queue.name in claims}
    capacity = {name: {"guarantee": _values(least), "max": _values(most)} for name, (least, most) in claims.items()}
    return asdict(queue) | {"capacity": capacity}


def _words(shares: dict[str, "Share"]) -> str:
    from shoal.model.config import EVERY_RESOURCE
    from shoal.model.units import format_size

    def words(key: str, value: float | str) -> str:
        if isinstance(value, str):
            share = f"weight {value[:-1]}" if value.endswith("w") else value
            return share if key == EVERY_RESOURCE else f"{share} of {key}"
        return format_size(value) if key == "memory" else f"{amount(value)} {key}"

    return ", ".join(words(key, value) for key, value in _values(shares).items())


def _rules(queue: "Queue") -> str:
    """The settings that differ from the defaults, under the file's keys."""
    from msgspec.structs import asdict

    from shoal.model.units import format_duration

    def spell(key: str, value: object) -> str:
        if isinstance(value, tuple):
            return " ".join(value) or "none"
        if isinstance(value, float):
            return format_duration(value) if key == "max_run_time" else f"{value:g}"
        return str(value).lower() if isinstance(value, bool) else str(value)

    defaults = asdict(type(queue)(queue.name, queue.capacity))
    return "; ".join(f"{key} {spell(key, value)}" for key, value in asdict(queue).items() if value != defaults[key])


commands = [group]
