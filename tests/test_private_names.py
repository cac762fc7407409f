"""Every private name of another package that the source uses is listed in the docs."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCUMENTED_BY_THEIR_OWNERS = {
    "_meta",
    "_state",
    "_base_manager",
    "_default_manager",
    "_asdict",
    "_fields",
    "_replace",
}


def private_names(source):
    """Names with a leading underscore that a module reads from an object other than `self`."""
    tree = ast.parse(source)
    used, own = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            (own if ast.unparse(node.value) == "self" else used).add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", ".get")):
            used |= {arg.value for arg in node.args if isinstance(arg, ast.Constant)}
    return {name for name in used - own if re.fullmatch(r"_[A-Za-z]\w+", str(name))}


def test_the_docs_list_them_all():
    modules = ROOT.joinpath("ratelimit_app").rglob("[!0-9]*.py")  # Migrations name our own.
    used = set().union(*(private_names(module.read_text()) for module in modules))
    listed = set(re.findall(r"\b_\w+", ROOT.joinpath("docs/reference/architecture.md").read_text()))
    assert "_resource_closers" in used
    assert used - DOCUMENTED_BY_THEIR_OWNERS - listed == set()
