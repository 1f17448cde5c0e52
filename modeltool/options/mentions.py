"""Finding the flags that a message names. Most messages serve several commands, and so cannot know their flags."""

import re

# The first two branches only skip text: the user's own, which is in quotes, and a flag that follows its command.
FLAG = re.compile(
    r"""
    (?<!\w)'[^']*'(?!\w)
    | \b(?:modeltool\ [a-z-]+|quantize|compare)\ --[a-z][a-z0-9-]*
    | (?P<verb>\b[Pp]ass\ )?(?<![^\s(])(?P<flag>--[a-z][a-z0-9-]*)
    """,
    re.VERBOSE,
)


def flags_in(text: str) -> list[str]:
    """Each flag that the text offers to the command at hand, once."""
    return list(dict.fromkeys(match["flag"] for match in FLAG.finditer(text) if match["flag"]))
