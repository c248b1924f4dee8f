"""`shoal apps` and `kill`, for applications of the lease API."""

import click

from shoal.cli.asking import ADDRESS, JSON, client, completer
from shoal.cli.output import amounts, note, print_json, print_table, say


@click.command()
@JSON
@ADDRESS
def apps(as_json: bool) -> None:
    """List your applications of the lease API, or as an administrator everyone's.

    \b
    Example:
      shoal apps --json
    """
    found = client().applications()
    if as_json:
        return print_json(found)
    if not found:
        return note("There are no applications of the lease API. `shoal jobs` lists jobs.")
    rows = (
        [
            app.id,
            app.name,
            app.user,
            app.queue,
            app.state,
            f"{app.progress:.0%}",
            str(app.leases),
            amounts(app.resources),
        ]
        for app in found
    )
    print_table(["ID", "Name", "User", "Queue", "State", "Progress", "Leases", "Holds"], rows, left=(0, 1, 2, 3, 4, 7))


@click.command()
@click.argument("id", shell_complete=completer(lambda: [app.id for app in client().applications()]))
@ADDRESS
def kill(id: str) -> None:
    """End an application that `shoal apps` lists. For a job, use `shoal cancel`.

    \b
    Example:
      shoal kill 3fa81c02d7e95b6a41c0
    """
    app = client().kill(id)
    say(f"{app.name} is {app.state}.")


commands = [apps, kill]
