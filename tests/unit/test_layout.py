"""The order of imports, the front doors, and one meaning to a class's name."""

import ast
import collections
import graphlib
import importlib

import pytest
from paths import ROOT

from reward_server.asr.catalog import KINDS
from reward_server.families import FAMILIES

# A module may import from its own layer and from those below it.
LAYERS = [
    *(
        f"training.{name}"
        for name in (
            *(
                "commands",
                "api",
                "runs",
                "report",
                "grpo",
                "supervised",
                "update",
                "evaluation",
                "data",
                "recipe",
            ),
            *("synthesis", "generation", "policy"),
        )
    ),
    *(
        f"reward_server.{name}"
        for name in (
            *("commands", "diagnostics", "serving", "scoring", "rewards", "voices"),
            "families",
            *("asr", "client", "corpora", "text", "runtime", "audio", "files", "console"),
            *("limits", "records", "language_names", "settings", "errors"),
        )
    ),
]
ENTRY_POINTS = {"reward_server", "reward_server.__main__", "training", "training.__main__"}
FRONT_DOORS = sorted(path.parent.name for path in ROOT.glob("reward_server/*/__init__.pyi"))


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {
    module_name(path): ast.parse(path.read_text("utf-8"))
    for package in ("reward_server", "training")
    for path in (ROOT / package).rglob("*.py")
}


def layer_of(module):
    return ".".join(module.split(".")[:2])


def imports_in(tree):
    """Our own modules that it imports, at the top or within a function."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names & set(MODULES)


IMPORTS = {name: imports_in(tree) for name, tree in MODULES.items() if name not in ENTRY_POINTS}


# The folders of the families and the recognisers, by the last part of their names.
OWN_FOLDERS = {type(each).__module__.rpartition(".")[2] for each in (*FAMILIES.values(), *KINDS)}
OWN_FOLDERS.add("from_file")
REGISTRIES = (
    "reward_server.families.catalog",
    "reward_server.asr.catalog",
    "training.policy.folders",
)


def own_folder(module):
    """The family or recogniser that a module belongs to, if any."""
    parts = module.split(".")
    has_such_folders = layer_of(module) in map(layer_of, REGISTRIES)
    return parts[2] if has_such_folders and OWN_FOLDERS & set(parts[2:3]) else None


def test_few_modules_stand_outside_a_folder():
    assert len(list(ROOT.glob("reward_server/*.py"))) <= 7


def test_every_module_is_in_a_layer_and_imports_only_downwards():
    assert set(map(layer_of, IMPORTS)) == set(LAYERS)
    upward = [
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports
        if LAYERS.index(layer_of(imported)) < LAYERS.index(layer_of(module))
    ]
    assert upward == []


def test_imports_have_no_cycle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert set(order) == set(IMPORTS)


def test_training_uses_front_doors_and_never_the_other_programs_commands():
    used = {
        imported
        for module, imports in IMPORTS.items()
        for imported in imports
        if module.startswith("training.") and imported.startswith("reward_server.")
        if not own_folder(imported)  # A family's two sides know each other.
    }
    assert {imported for imported in used if imported != layer_of(imported)} == set()
    assert "reward_server.commands" not in used


def test_only_a_registry_imports_from_a_familys_or_a_recognisers_folder():
    outsiders = {
        module
        for module, imports in IMPORTS.items()
        for imported in imports
        if own_folder(imported) not in (None, own_folder(module))
    }
    # The benchmark's workload is defined with SenseVoiceSmall, whatever the family.
    benchmarks = ("random_networks", "transcription")  # The second times Whisper.
    assert outsiders == {
        *REGISTRIES,
        *(f"reward_server.diagnostics.benchmark.{name}" for name in benchmarks),
    }


def names_in(tree):
    """The names of families and recognisers that it has as whole strings. Mini is only a model."""
    names = {*FAMILIES, *(name for kind in KINDS for name in kind.names)} - {"mini"}
    names |= {each.title.lower() for each in (*FAMILIES.values(), *KINDS)} | OWN_FOLDERS
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return names & {value.lower() for value in constants if isinstance(value, str)}


def test_nothing_outside_their_folders_branches_on_a_family_or_a_recogniser():
    others = {module: tree for module, tree in MODULES.items() if not own_folder(module)}
    named = {(layer_of(module), name) for module, tree in others.items() for name in names_in(tree)}
    assert named == {
        *(
            ("reward_server.settings", default)
            for default in ("cosyvoice2", "sensevoice", "paraformer", "qwen3-tts")
        ),
        ("reward_server.serving", "sensevoice"),  # upstream's name for a Triton model
    }
    comparing = [
        module
        for module, tree in others.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare | ast.MatchValue) and names_in(node)
    ]
    assert comparing == []


def test_the_scorers_stages_do_not_import_one_another():
    stages = {f"reward_server.{name}" for name in ("scoring.token2wav", "scoring.transcriber")}
    stages.add("reward_server.rewards.reward")
    for stage in stages:
        assert IMPORTS[stage] & stages == set()


@pytest.mark.parametrize("package", FRONT_DOORS)
def test_every_name_at_a_front_door_exists(package):
    module = importlib.import_module(f"reward_server.{package}")
    assert module.__all__
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


def public_classes():
    return [
        (module, node)
        for module, tree in MODULES.items()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]


def test_no_two_public_classes_share_a_name():
    counts = collections.Counter(node.name for _, node in public_classes())
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_public_class_has_a_docstring():
    bare = [(module, node.name) for module, node in public_classes() if not ast.get_docstring(node)]
    assert bare == []
