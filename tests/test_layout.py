"""The rules of docs/architecture.md that import-linter does not hold."""

import ast
import graphlib
import re

import pytest
from support import ROOT

from modeltool.formats.table import FORMATS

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


# What reads, writes or runs one format. A torch module is a value of the Python API, so load.checkpoint is not listed.
OF_ONE_FORMAT = re.compile(
    r"onnx|modeltool\.(formats\.(?!base|table)|load\.(onnx|tflite|generative)|backends\.(onnx|litert|genai))"
)
LISTS_OF_LIBRARIES = {PACKAGE / "api/doctor.py", PACKAGE / "driver/keys.py"}


def without_annotations(tree):
    """The nodes of a file, but for the literal types with which the API tells an editor its choices."""
    literals = (
        node for node in ast.walk(tree) if isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Literal"
    )
    typed = {part for literal in literals for part in ast.walk(literal)}
    return [node for node in ast.walk(tree) if node not in typed]


@pytest.mark.parametrize("package", ["driver", "api"])
def test_the_driver_and_the_api_name_no_format(package):
    names = "|".join(kind.name for kind in FORMATS)
    suffixes = "|".join(re.escape(suffix) for kind in FORMATS for suffix in kind.suffixes)
    of_a_format = re.compile(rf"{names}|[\w.]*({suffixes})")
    found = []
    for path in set((PACKAGE / package).rglob("*.py")) - LISTS_OF_LIBRARIES:
        for node in without_annotations(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                is_named = OF_ONE_FORMAT.match(node.module)
            elif isinstance(node, ast.Import):
                is_named = any(OF_ONE_FORMAT.match(alias.name) for alias in node.names)
            elif isinstance(node, ast.Constant):
                is_named = of_a_format.fullmatch(str(node.value))
            else:
                is_named = isinstance(node, ast.Compare) and "model_format" in ast.unparse(node)
            if is_named:
                found.append(f"{path.name}:{node.lineno}")
    assert not found
