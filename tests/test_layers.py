import ast

import pytest

from tests.support import ROOT

LEVELS = [["failure", "jsonio", "__version__"], ["text", "config"], ["wire", "plan"], ["server"], ["commands"], ["cli"]]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}
FILES = [path.relative_to(ROOT) for path in sorted((ROOT / "proxy").rglob("*.py")) if not path.name.startswith("__")]


@pytest.mark.parametrize("path", FILES, ids=str)
def test_imports_point_down_and_only_the_server_does_io(path):
    own, imported = path.parts[1].removesuffix(".py"), []
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported += [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
    assert all(LEVEL[name[1]] <= LEVEL[own] for name in imported if name[0] == "proxy")
    if LEVEL[own] < LEVEL["server"]:
        assert not {name[0] for name in imported} & {"aiohttp", "asyncio", "socket", "structlog"}
