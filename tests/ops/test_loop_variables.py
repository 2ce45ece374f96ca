"""Triton carries a variable round a loop only if one trial pass changes it. The interpreter can't show that."""

import ast
from pathlib import Path

import fusedops


def assignments(node):
    for statement in ast.walk(node):
        if isinstance(statement, ast.Assign):
            target, value = statement.targets[0], statement.value
            in_step = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
            pairs = (
                zip(target.elts, value.elts)
                if in_step
                else [(name, value) for name in getattr(target, "elts", [target])]
            )
            yield from ((name.id, source, statement.lineno) for name, source in pairs if isinstance(name, ast.Name))


def risky_copies(source):
    """Where a loop sets a variable from before it to another such variable, which may hold the same value."""
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef):
            continue
        for loop in ast.walk(function):
            if isinstance(loop, ast.For) and ast.unparse(loop.iter).startswith(("range(", "tl.range(")):
                earlier = {name for name, _, line in assignments(function) if line < loop.lineno}
                for name, value, line in assignments(loop):
                    if name in earlier and isinstance(value, ast.Name) and value.id in earlier:
                        yield f"{function.name}, line {line}: {name} = {value.id}"


def test_the_check_sees_a_window_kept_in_two_variables():
    source = "def f():\n above, centre = z, z\n for i in range(n):\n  above, centre = centre, load(i)"
    assert list(risky_copies(source)) == ["f, line 4: above = centre"]


def test_no_kernel_has_one():
    sources = [path.read_text() for path in Path(fusedops.__file__).parent.rglob("*.py")]
    assert [copy for source in sources if "import triton.language" in source for copy in risky_copies(source)] == []
