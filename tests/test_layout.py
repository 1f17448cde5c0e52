"""The rules of docs/architecture.md that import-linter does not hold."""

import ast
import graphlib

from support import ROOT

PACKAGE = ROOT / "modeltool"


def test_no_folder_is_crowded():
    for folder in {path.parent for path in PACKAGE.rglob("*.py")}:
        count = sum(path.is_file() for path in folder.iterdir())
        assert count <= 22, folder


def test_no_files_import_each_other():
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    imports = {
        name: {
            imported
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for imported in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
            if imported in files
        }
        for name, path in files.items()
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(files)  # a cycle raises
