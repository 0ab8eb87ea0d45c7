"""ARCHITECTURE.md is a map that matches the code."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src/pinfold"
MAP = (ROOT / "ARCHITECTURE.md").read_text()
QUOTED = set(re.findall(r"`([a-z][a-z0-9_.]*)`", MAP))
NOT_MODULES = {"pinfold.__all__", "pyproject.toml", "openat2", "drive", "typing"}


def test_every_package_and_module_on_the_map_exists():
    paths = {name: SOURCE / name.replace(".", "/") for name in QUOTED - NOT_MODULES}
    found = {n for n, p in paths.items() if p.with_suffix(".py").exists() or any(p.rglob("*.py"))}
    assert found == paths.keys()


def test_every_package_is_on_the_map():
    folders = (path.parent.relative_to(SOURCE) for path in SOURCE.glob("*/**/__init__.py"))
    packages = {".".join(folder.parts) for folder in folders}
    assert packages - QUOTED == {"service.records.migrations.versions"}


def test_the_layers_on_the_map_are_those_that_are_enforced():
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    enforced = [layer.split(" | ") for layer in tools["importlinter"]["contracts"][0]["layers"]]
    table = MAP.partition("## The packages")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`[^|]+`) \|", table, re.MULTILINE)
    assert [re.findall(r"\w+", row) for row in rows] == enforced


def test_the_map_links_only_to_pages_that_exist():
    links = re.findall(r"\]\(([^)#]+)", MAP)
    assert [link for link in links if (ROOT / link).exists()] == links != []
