"""Imports point one way: cli -> connectors and report -> pipeline -> online -> mixture."""

import ast
import importlib.util
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"commands", "errors", "fields", "keywords", "limits", "options", "plain", "results"},
    {"mixture"},
    {"online"},
    {"pipeline", "estimator", "monitor", "interop"},
    {"connectors", "report"},
    {"cli", "__init__"},
    {"__main__"},
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}
ONLINE_LAYERS = [
    {"__init__", "settings", "block", "tracking"},
    {"alerts", "buckets", "calibration", "repeats", "storage"},
    {"clusters", "summaries"},
    {"detectors"},
    {"discovery", "history"},
    {"state"},
    {"admission", "explanation", "lifecycle", "schedule", "scoring", "saving", "progress", "replicas"},
    {"arrival", "paging", "review"},
    {"incidents", "learning", "startup"},
    {"processing"},
    {"operations"},
    {"model"},
]
ONLINE_HEIGHT = {part: height for height, layer in enumerate(ONLINE_LAYERS) for part in layer}


def source_files():
    """Each file with the parts of its module's name."""
    for folder, package in (("streamgmm", ()), ("connectors", ("connectors",))):
        for path in (ROOT / folder).rglob("*.py"):
            yield path, ("streamgmm", *package, *path.relative_to(ROOT / folder).with_suffix("").parts)


def imported_names(path, package):
    """The dotted names that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def imported_parts(path, package):
    """The top-level parts of streamgmm among them."""
    for name in imported_names(path, package):
        if name.startswith("streamgmm."):
            yield name.split(".")[1] if name.split(".")[1] in HEIGHT else "__init__"


def test_every_part_has_a_layer():
    assert {module[1] for _, module in source_files()} <= HEIGHT.keys()


def test_no_import_points_up():
    upward = [
        f"{path.relative_to(ROOT)} imports {part}"
        for path, module in source_files()
        for part in imported_parts(path, ".".join(module[:-1]))
        if HEIGHT[part] > HEIGHT[module[1]]
    ]
    assert not upward


def test_within_online_every_import_points_down():
    files = [(path, module) for path, module in source_files() if module[1] == "online"]
    assert {module[2] for _, module in files} == ONLINE_HEIGHT.keys()
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path, module in files
        for name in imported_names(path, ".".join(module[:-1]))
        if name.startswith("streamgmm.online.")
        and (part := name.split(".")[2]) != module[2]
        and ONLINE_HEIGHT[part] >= ONLINE_HEIGHT[module[2]]
    ]
    assert not wrong


def test_one_module_makes_all_private_calls_of_torch():
    private = re.compile(r"torch(\.\w+)*\.(_[A-Za-z]|ops\.)")
    assert [path.name for path, _ in source_files() if private.search(path.read_text())] == [
        "torch_internals.py"
    ]
