"""The manual's links, the docstrings, the benchmarks' answers, and the direction of imports."""

import ast
import graphlib
import inspect
import re

import numpy as np
import pytest

import gdjax
from benchmarks import __main__ as suite
from benchmarks import networks, workloads
from tests.helpers import PAGES, ROOT

LAYERS = [
    "_study",
    "_api",
    "_resume",
    "_engine",
    "_lowering",
    "_build",
    "_results",
    "_solver",
    "_verdict",
    "_inputs",
    "_tracing",
]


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
        for node in ast.walk(ast.parse(path.read_text())):  # Also those in functions, and those only for types.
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


@pytest.mark.parametrize(
    "name",
    [
        "minimize",
        "sweep",
        "load",
        "over",
        "minibatches",
        "stream",
        "concat",
        "tune",
        "between",
        "sharpness",
        "Record",
        "Halving",
    ],
)
def test_help_explains_every_argument(name):
    entry = getattr(gdjax, name)
    assert re.findall(r"^ {4}(\w+): ", inspect.getdoc(entry), re.M) == list(inspect.signature(entry).parameters)


def test_the_entry_points_agree_on_their_defaults():
    minimize, maximize, sweep = (inspect.signature(f).parameters for f in (gdjax.minimize, gdjax.maximize, gdjax.sweep))
    assert minimize == maximize and all(
        sweep[name].default == minimize[name].default for name in sweep.keys() & minimize
    )
