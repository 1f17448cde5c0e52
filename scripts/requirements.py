"""Print the dependencies in ./pyproject.toml, with those of the named extras, one a line."""

import argparse
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("extras", nargs="*", help="separated by commas or spaces; cpu is added unless cuda is named")
parser.add_argument("--floors", action="store_true", help="pin each to its lower bound")
options = parser.parse_args()
project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
offered = project["optional-dependencies"]


def names_in(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def requirements_of(extras: list[str]) -> Iterator[str]:
    """An extra that names others of this project gives theirs, or pip would look for the project in the index."""
    for extra in extras:
        if extra not in offered:
            parser.error(f"there is no extra '{extra}'. Choose from: {', '.join(offered)}")
        for requirement in offered[extra]:
            own = re.fullmatch(rf"{project['name']}\[(.*)]", requirement)
            yield from requirements_of(names_in(own[1])) if own else [requirement]


chosen = names_in(" ".join(options.extras))
if {"cpu", "cuda"} <= set(chosen):
    parser.error("name cpu or cuda, not both: their builds of ONNX Runtime overwrite each other")
for requirement in dict.fromkeys(
    [*project["dependencies"], *requirements_of(chosen + ["cpu"] * ("cuda" not in chosen))]
):
    print(requirement.replace(">=", "==") if options.floors else requirement)
