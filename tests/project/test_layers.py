"""Dependencies run one way. docs/architecture.md draws the layers."""

import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "reclaim/src"
# A folder may use only those in later layers.
LAYERS = "bindings frameworks,pools,actions traits offload survey notebook heap,report base"
DEPTH = {name: at for at, layer in enumerate(LAYERS.split()) for name in layer.split(",")}
FILES = [path for path in SOURCE.glob("*/**/*.rs") if path.name != "tests.rs"]


def test_every_folder_has_a_layer():
    assert {path.name for path in SOURCE.iterdir()} == {"lib.rs", *DEPTH}


@pytest.mark.parametrize("folder", DEPTH)
def test_a_folder_uses_only_lower_layers(folder):
    for path in (path for path in FILES if SOURCE / folder in path.parents):
        used = set(re.findall(r"\bcrate::(\w+|\{)", path.read_text())) - {folder}
        assert [name for name in used if DEPTH.get(name, -1) <= DEPTH[folder]] == [], path


def test_no_framework_uses_another():
    for path in (path for path in FILES if SOURCE / "frameworks" in path.parents):
        own = path.relative_to(SOURCE).parts[1]
        assert set(re.findall(r"crate::frameworks::(\w+|\{)", path.read_text())) <= {own}, path


def test_actions_name_no_framework():
    names = {path.stem for path in (SOURCE / "frameworks").iterdir()} - {"mod", "tests"}
    for path in (SOURCE / "actions").rglob("*.rs"):
        assert not re.search(rf"(?i)\b({'|'.join(names)})\b", path.read_text()), path


def test_torchs_private_names_are_in_one_file():
    private = re.compile(r'"(?:torch\.)?_(?!_|vramreclaim)\w')
    torchs = [path for path in FILES if "torch" in path.parts]
    users = [path.name for path in torchs if private.search(path.read_text())]
    assert users == ["compat.rs"]
