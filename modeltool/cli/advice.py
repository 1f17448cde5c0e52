"""Keeping advice true of the command that gives it."""

import click

from modeltool.options.mentions import flags_in

_LIKELIEST = ("quantize", "export", "eval", "compare")  # where a user would take a flag that this command lacks


def spellings(command: click.Command) -> set[str]:
    return {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}


def with_owners(text: str, name: str, commands: dict[str, click.Command]) -> str:
    """Where a message names flags that the command `name` does not have, add which command has them."""
    own = spellings(commands[name])
    by_owner: dict[str, list[str]] = {}
    for flag in flags_in(text):
        owner = next((other for other in (*_LIKELIEST, *commands) if flag in spellings(commands[other])), None)
        if owner and flag not in own:
            by_owner.setdefault(owner, []).append(flag)
    notes = [f"modeltool {owner} takes {', '.join(flags)}" for owner, flags in by_owner.items()]
    return f"{text} ({'; '.join(notes)}, and {name} does not.)" if notes else text


def for_this_command(text: str) -> str:
    context = click.get_current_context(silent=True)
    if context is None or context.parent is None or not isinstance(context.parent.command, click.Group):
        return text
    return with_owners(text, str(context.command.name), dict(context.parent.command.commands))
