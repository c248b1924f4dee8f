"""`shoal completion`."""

import os

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]), required=False)
@click.pass_context
def completion(context: click.Context, shell: str | None) -> None:
    """Print the script that completes commands, options, nodes and queues.

    \b
    Examples:
      shoal completion bash >> ~/.bashrc
      shoal completion zsh >> ~/.zshrc
      shoal completion fish > ~/.config/fish/completions/shoal.fish
    """
    kind = get_completion_class(shell or os.path.basename(os.environ.get("SHELL", "")))
    if kind is None:
        raise click.UsageError("Name your shell: bash, zsh or fish.")
    print(kind(context.find_root().command, {}, "shoal", "_SHOAL_COMPLETE").source())


commands = [completion]
