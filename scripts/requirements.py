"""Print the dependencies in ./pyproject.toml, with those of the named extras, one a line."""

import argparse
import tomllib
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("extras", nargs="*")
parser.add_argument("--floors", action="store_true", help="pin each to its lower bound")
options = parser.parse_args()

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [name for extra in options.extras for name in project["optional-dependencies"][extra]]
for requirement in [*project["dependencies"], *extras]:
    print(requirement.replace(">=", "==") if options.floors else requirement)
