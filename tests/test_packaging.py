"""The wheel, the light client, and the order of imports."""

import ast
import graphlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("reward_server", "training")
HEAVY = ("torch", "transformers", "pytriton", "pypinyin", "pydantic", "yaml", "filelock", "tqdm")
WITHOUT_EXTRAS = f"import sys; sys.modules.update(dict.fromkeys({HEAVY}))\n"


def sources():
    files = (path for package in PACKAGES for path in (ROOT / package).rglob("*"))
    return [path for path in files if path.is_file() and "__pycache__" not in path.parts]


def test_the_wheel_has_every_file_of_both_packages(tmp_path):
    for name in (*PACKAGES, "pyproject.toml", "README.md", "LICENSE", "NOTICE"):
        (shutil.copytree if name in PACKAGES else shutil.copy)(ROOT / name, tmp_path / name)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    assert packed == {path.relative_to(ROOT).as_posix() for path in sources()}


@pytest.mark.parametrize("package", PACKAGES)
def test_help_needs_no_extra_and_a_command_says_which_it_needs(package, tmp_path):
    def run(*arguments):
        script = WITHOUT_EXTRAS + f"from {package}.commands.main import main; main()"
        command = [sys.executable, "-c", script, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    assert "COMMAND" in run("--help").stdout
    assert 'pip install ".[' in run("bench").stderr


def imported_modules(path):
    """At import, or within a function; not for type checkers alone."""
    tree = ast.parse(path.read_text("utf-8"))
    tree.body = [
        n for n in tree.body if not (isinstance(n, ast.If) and "TYPE_CHECKING" in ast.dump(n.test))
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    files = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts): p
        for p in sources()
        if p.suffix == ".py"
    }
    graph = {name: set(imported_modules(path)) & set(files) for name, path in files.items()}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    layers = [
        "reward_server",
        "training.policy",
        "training.synthesis",
        "training.evaluation",
        "training.grpo",
        "training.commands",
    ]

    def layer(name):
        return next((at for at, prefix in enumerate(layers) if name.startswith(prefix)), None)

    upward = [
        (name, other)
        for name, others in graph.items()
        for other in others
        if None not in (layer(name), layer(other)) and layer(other) > layer(name)
    ]
    assert upward == []


def test_sensevoice_loads_part_of_funasr_and_leaves_the_whole_to_its_caller():
    script = """
import sys
import reward_server.asr.sensevoice
assert not {"funasr", "sklearn"} & set(sys.modules)
from funasr.register import tables
assert {"SenseVoiceSmall", "Paraformer"} <= set(tables.model_classes)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
