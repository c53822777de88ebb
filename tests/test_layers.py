"""No package imports a higher layer of the table in docs/architecture.md."""

import ast
import re

from tests.support import ROOT


def read_layer_indices():
    rows = re.findall(r"^\| (`\w+/`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    return {package: index for index, row in enumerate(rows) for package in re.findall(r"\w+", row)}


def find_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
            yield from (name.split(".")[1] for name in names if name.startswith("sepcli."))


def test_no_package_imports_a_higher_layer():
    layer_indices = read_layer_indices()
    assert set(layer_indices) == {path.parent.name for path in ROOT.glob("sepcli/*/__init__.py")}
    violations = [
        f"{path.relative_to(ROOT)} imports {imported}"
        for package, index in layer_indices.items()
        for path in (ROOT / "sepcli" / package).rglob("*.py")
        for imported in find_imported_packages(path)
        if layer_indices.get(imported, index) < index
    ]
    assert violations == []
