"""Test the installed package: its exported names, imports, extras and shell completion."""

import os
import subprocess
import sys
import tomllib

import pytest

import sensord as package
from sensord.detect import model_files
from sensord.storage import tensor_file
from tests.conftest import ROOT, require_programs

DEMO = ROOT / "pcaps/demo.pcap"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OPTIONAL_MODULES = "torch", "sklearn", "xgboost", "matplotlib", "dask", "distributed", "pyshark"


def test_every_name_resolves_and_is_in_the_manual():
    manual = (ROOT / "docs/python.md").read_text()
    for name in package.__all__:
        assert getattr(package, name).__name__ == name and f"`{name}" in manual


@pytest.mark.parametrize("name", ["analyze", "classify", "infer_protocols", "inspect", "teach", "train", "try_plugin"])
def test_each_function_returns_an_exported_type(name):
    returned = getattr(package, name).__annotations__["return"]
    assert getattr(returned, "__name__", returned) in package.__all__


def test_every_entry_point_reapplies_updates_after_upgrade(sensord, tmp_path):
    site, incident = tmp_path / "site", package.analyze(DEMO).incidents[0]
    taught = package.teach(incident, site, label="benign").model
    header, arrays = taught.to_section()
    tensor_file.write_sections(
        site / model_files.TAUGHT_FILE, {"model": (header | {"about": taught.about | {"base": "an older one"}}, arrays)}
    )
    assert package.Model.load(site).version != taught.version

    analysis = package.analyze(DEMO, model=site)
    assert analysis.summary["model"] == taught.version and incident.id not in [each.id for each in analysis.incidents]
    assert taught.version in sensord("analyze", DEMO, "--model", site, "--json").stdout
    assert taught.version in sensord("model", "show", "--model", site).stdout


def test_minimal_install_works_and_names_missing_extras(sensord, tmp_path):
    assert not [name for name in PROJECT["dependencies"] if name.startswith((*OPTIONAL_MODULES, "scikit-learn"))]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL_MODULES}))")
    (table := tmp_path / "t.csv").write_text("size,label\n" + "1,benign\n900,attack\n" * 30)
    plain = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    sensord("analyze", DEMO, "--out", tmp_path / "out", **plain)
    incident = package.analyze(DEMO).incidents[0].id
    for extra, *command in (
        ("train", "train", table, "--model", tmp_path / "model"),
        ("train", "evaluate", table),
        ("cluster", "analyze", DEMO, "--workers", 2),
        ("wireshark", "inspect", tmp_path / "out", incident, "--dissect"),
    ):
        assert extra in PROJECT["optional-dependencies"]
        assert sensord(*command, status=1, **plain).stderr.endswith(f"pip install '.[{extra}]'\n")


def test_bash_completes_commands_options_and_choices(tmp_path):
    require_programs("bash")
    script = """
    sensord --install-completion > /dev/null; . ~/.bashrc
    function=$(complete -p sensord | sed 's/.*-F //; s/ .*//')
    for line in "sensord ana" "sensord analyze --sin" "sensord model ro" "sensord train --method so"; do
        COMPREPLY=(); COMP_WORDS=($line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        $function sensord; echo "${COMPREPLY[@]}"
    done
    """
    (tmp_path / "sensord").write_text(f"#!{sys.executable}\nfrom sensord.cli import main\nmain()")
    (tmp_path / "sensord").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), "HOME": str(tmp_path)}
    answers = subprocess.check_output(["bash", "-ec", script], env=env, text=True)
    assert answers.splitlines() == ["analyze", "--since", "rollback", "soinn"]
