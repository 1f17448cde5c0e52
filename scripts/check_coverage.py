"""Print each package's coverage of lines and branches, and fail where a package that decides or publishes is low."""

import io
import sys
from pathlib import Path

import coverage

PACKAGE = Path(__file__).resolve().parent.parent / "modeltool"
LEAST = {"driver": 90, "verify": 90}  # in percent


def main() -> int:
    measured = coverage.Coverage()
    measured.load()

    def percent(folder: Path) -> float:
        return measured.report(include=[f"{folder}/**"], file=io.StringIO())

    found = {init.parent.name: percent(init.parent) for init in sorted(PACKAGE.glob("*/__init__.py"))}
    print("Coverage of lines and branches")
    for name, value in (found | {"all": percent(PACKAGE)}).items():
        print(f"  {name:<14}{value:5.1f} %")
    low = [name for name, least in LEAST.items() if found[name] < least]
    for name in low:
        print(f"{name}/ is under {LEAST[name]} %. To see what never ran: coverage report --show-missing")
    return 1 if low else 0


if __name__ == "__main__":
    sys.exit(main())
