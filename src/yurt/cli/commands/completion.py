import click
from click.shell_completion import get_completion_class

from yurt.cli import terminal


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    \b
    Examples:
      eval "$(yurt completion bash)"
      yurt completion fish > ~/.config/fish/completions/yurt.fish
    """
    kind = get_completion_class(shell)
    assert kind
    terminal.say(kind(context.find_root().command, {}, "yurt", "_YURT_COMPLETE").source())
