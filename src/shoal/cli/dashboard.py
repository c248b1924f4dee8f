"""`shoal dashboard` and `shoal metrics`."""

import contextlib
import sys
from typing import TYPE_CHECKING

import click

from shoal.cli.asking import ADDRESS, address
from shoal.cli.output import say

if TYPE_CHECKING:
    from shoal.dashboard.source import Source

_FILE = click.Path(exists=True, dir_okay=False)


def _source() -> "Source":
    from shoal.dashboard.source import Source

    return click.get_current_context().with_resource(contextlib.closing(Source(address())))


def _tell(*lines: str) -> None:
    with contextlib.suppress(OSError):  # the server outlives its terminal
        for line in lines:
            say(line)
        sys.stdout.flush()


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="PORT", help="[default: any that is free]")
@click.option("--any-account", is_flag=True, help="Let the link work in a browser that another account runs.")
@ADDRESS
def dashboard(port: int, any_account: bool) -> None:
    """Serve a live web page of the cluster on this machine, and print a link to it.

    The page can see and cancel what you can. Each link logs one browser in, and then the next is printed.

    \b
    Examples:
      shoal dashboard
      ssh -t -L 8265:127.0.0.1:8265 gpu-01 shoal dashboard --port 8265
    """
    from itertools import chain, repeat

    from shoal.dashboard import api, guard, serving

    source = _source()
    with serving.listen("127.0.0.1", port) as sock:
        link = f"http://127.0.0.1:{sock.getsockname()[1]}/#login="
        headings = chain(
            ["Open this link, which works once. Ctrl-C stops the dashboard."],
            repeat("A browser has logged in. For another, use this link."),
        )
        accounts = None if any_account else guard.own_accounts()
        logins = guard.Logins(lambda code: _tell(next(headings), f"  {link}{code}"), accounts)
        server = serving.server(api.application(source, logins))
        logins.renew()
        server.run_until_stopped(sock, source.close)


@click.command()
@click.option("--listen", metavar="[HOST:]PORT", help="Serve them at /metrics. [default host: 127.0.0.1]")
@click.option("--token-file", type=click.Path(dir_okay=False), help="What a scraper must send. It is made if need be.")
@click.option("--tls-cert", type=_FILE, help="Serve HTTPS with this certificate, in PEM.")
@click.option("--tls-key", type=_FILE, help="Its key, if that is in another file.")
@click.option("--public", is_flag=True, help="Need no token: whoever can reach the port may read them.")
@ADDRESS
def metrics(
    listen: str | None, token_file: str | None, tls_cert: str | None, tls_key: str | None, public: bool
) -> None:
    """Print Prometheus metrics of queues, nodes, waits, preemptions and the scheduler, or serve them.

    \b
    Examples:
      shoal metrics
      shoal metrics --listen 9265 --token-file /etc/prometheus/shoal.token
    """
    from shoal.dashboard import metrics, serving
    from shoal.wire import tcp

    if listen is None:
        if token_file or tls_cert or tls_key or public:
            raise click.UsageError("Those options go with --listen.")
        sys.stdout.buffer.write(metrics.exposition(_source()))
        return
    if public == bool(token_file):
        raise click.UsageError("Give either --token-file, for a file that the scraper can read, or --public.")
    if tls_key and not tls_cert:
        raise click.UsageError("--tls-key goes with --tls-cert.")
    if not listen.rpartition(":")[2].isdecimal():
        raise click.UsageError("--listen needs a port, as in 9265 or 10.0.0.5:9265.")
    host, port = tcp.split_address(listen if ":" in listen else f"127.0.0.1:{listen}")
    if not (public or tls_cert or host in ("127.0.0.1", "::1", "localhost")):
        raise click.UsageError("The token would cross the network in the clear. Give --tls-cert, or use --public.")
    source = _source()
    with serving.listen(host, port) as sock:
        port = sock.getsockname()[1]
        server = serving.server(
            metrics.application(source, metrics.token_in(token_file) if token_file else None), tls_cert, tls_key
        )
        _tell(f"Serving metrics at http{'s' * bool(tls_cert)}://{tcp.join_address(host, port)}/metrics")
        server.run_until_stopped(sock, source.close)


commands = [dashboard, metrics]
