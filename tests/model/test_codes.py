"""The table of warnings agrees with the source, and with the manual."""

import ast
import re

from tests.helpers import ROOT
from topomap.model.codes import FAILS_STRICT


def test_the_table_has_just_the_codes_that_the_source_gives():
    given = set()
    for path in ROOT.glob("topomap/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_call = isinstance(node, ast.Call) and len(node.args) == 2
            if is_call and re.search(r"(Notice|s\.add|found\.add)$", ast.unparse(node.func)):
                given |= set(re.findall(r"'([a-z-]+)'", ast.unparse(node.args[0])))
    assert given == set(FAILS_STRICT)


def test_the_manual_lists_just_the_advice():
    page = (ROOT / "docs" / "rules.md").read_text()
    table = page.partition("| Code | Cause |")[2].partition("\n\n")[0]
    listed = {code for row in table.splitlines()[2:] for code in row.split("|")[1].split("`")[1::2]}
    assert listed == {code for code, fails in FAILS_STRICT.items() if not fails}
