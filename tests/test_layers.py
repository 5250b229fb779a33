"""Imports run only the way `docs/architecture.md` draws them."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = "torch_onnx_legacy"


def rows():
    table = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("## Layers")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)/?`", cell)}


def files():
    """Each source file, with the package or the top-level module that it belongs to."""
    for path in (ROOT / PACKAGE).rglob("*.py"):
        yield path, path.relative_to(ROOT / PACKAGE).parts[0].removesuffix(".py")
    yield from ((path, "symbolics") for path in (ROOT / "symbolics").glob("*.py"))


def imported(node):
    """The modules that run when `node` does. An import for annotations alone is none."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and not node.level:
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def test_the_table_names_every_module_and_no_other():
    assert set(rows()) == {unit for _, unit in files()}


def test_imports_run_downward():
    row, upward = rows(), []
    for path, unit in files():
        for name in imported(ast.parse(path.read_text(encoding="utf-8"))):
            package, _, rest = name.partition(".")
            other = rest.partition(".")[0] or "__init__"
            if package == PACKAGE and other != unit and row.get(other, -1) <= row[unit]:
                upward.append(f"{path.relative_to(ROOT)} imports {name}")
    assert not upward
