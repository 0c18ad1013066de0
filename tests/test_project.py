"""The examples, the code in the manual, the benchmarks' answers, and the direction of imports."""

import ast
import doctest
import graphlib
import inspect
import re

import numpy as np
import pytest

import gdjax
from benchmarks import __main__ as suite
from benchmarks import networks, workloads
from tests.helpers import ROOT, run_python

EXPECTED = {
    "ascent": ["mean 5.000, standard deviation 2.000"],
    "bounded_fit": ["CONVERGED", "level: 0,"],
    "demo": ["2/L:                     0.013863", "begins at:            0.01387", "optax, jit and vmap"],
    "digits": ["128 runs", "By validation loss"],
    "fractal": ["DIVERGED"],
    "himmelblau": ["( 3.000,  2.000)", "(-2.805,  3.131)", "(-3.779, -3.283)", "( 3.584, -1.848)"],
    "line_fit": ["CONVERGED after 4,035 steps", "[0.515833, 0.969922]"],
    "optimizers": ["optimizer=momentum"],
    "parabola": ["CONVERGED after 204 steps"],
    "ridge": ["CONVERGED: penalty 0."],
    "rosenbrock": ["CONVERGED after 26,033 steps"],
    "three_rates": ["learning_rate=0.15"],
}
LAYERS = ["_api", "_engine", "_lowering", "_results", "_descent", "_inputs", "_tracing"]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(path, tmp_path):
    output = run_python(path, cwd=tmp_path)
    assert [text for text in EXPECTED[path.stem] if text not in output] == [], output


@pytest.mark.parametrize("page", [page for page in PAGES if CODE.search(page.read_text())], ids=lambda page: page.name)
def test_code_in_the_manual(page, tmp_path):
    """A page's blocks run as one script. Shown output must match but for its digits, which rounding may change."""
    blocks = CODE.findall(page.read_text())
    outputs = run_python("-c", "print('<end>')\n".join(code for code, _ in blocks), cwd=tmp_path).split("<end>\n")
    for (_, shown), output in zip(blocks, outputs, strict=True):
        pattern = re.sub(r"\d[\d.,e+-]*", "...", shown) or "..."
        assert doctest.OutputChecker().check_output(pattern, output, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE), (
            output
        )


def test_links_lead_somewhere_and_the_reference_is_whole():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
    reference = (ROOT / "docs" / "reference.md").read_text()
    names = [name for module in (gdjax, gdjax.stop, gdjax.steps, gdjax.plot) for name in module.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []


def test_the_benchmark_checks_answers(standard_promotion):
    work = workloads.load()["8 short runs"]
    ours, *others = (call() for call in suite.contenders(work, "sgd").values())
    assert ours.converged.all() and [suite.agreement(work, ours, *other) for other in others] == [1] * len(others)
    assert suite.agreement(work, ours, np.asarray(others[0][0]) * 2, others[0][1]) == 0


def test_the_network_benchmark_checks_answers(standard_promotion):
    work = networks.load()["network, digits"]._replace(epochs=2, rates=np.array([0.01, 0.1]))
    ours, *others = (call() for call in work.contenders().values())
    assert [networks.agreement(ours, theirs) for theirs in (*others, 3 * ours)] == [1] * len(others) + [0]


def _imports():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "gdjax").rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def imported(path):
        statements = ast.parse(path.read_text()).body  # Not those under `if TYPE_CHECKING`, which never run.
        for node in statements:
            if isinstance(node, ast.ImportFrom):
                yield from (full if (full := f"{node.module}.{a.name}") in paths else node.module for a in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)

    return {name: set(imported(path)) & set(paths) for name, path in paths.items()}


def test_imports_run_down_the_layers():
    def depth(name):
        return next((index for index, layer in enumerate(LAYERS) if name.startswith(f"gdjax.{layer}")), -1)

    graph = _imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 50  # This raises on a cycle.
    assert [(name, used) for name in graph for used in graph[name] if depth(used) < depth(name)] == []
    assert {name.split(".")[1] for name in graph if "." in name} == {*LAYERS, "benchmark", "plot", "steps", "stop"}


@pytest.mark.parametrize("name", ["minimize", "sweep", "load", "over", "minibatches", "sharpness", "Record", "Halving"])
def test_help_explains_every_argument(name):
    entry = getattr(gdjax, name)
    assert re.findall(r"^ {4}(\w+): ", inspect.getdoc(entry), re.M) == list(inspect.signature(entry).parameters)


def test_the_entry_points_agree_on_their_defaults():
    minimize, maximize, sweep = (inspect.signature(f).parameters for f in (gdjax.minimize, gdjax.maximize, gdjax.sweep))
    assert minimize == maximize and all(
        sweep[name].default == minimize[name].default for name in sweep.keys() & minimize
    )
