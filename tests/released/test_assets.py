"""What is released as files: alerts, the Java and Go routers, their vectors, and the package's metadata."""

import hashlib
import json
import re
import tomllib

import yaml
from packaging.requirements import Requirement

from tests.released import facts
from tests.released.facts import ROOT, words

ROUTING = ROOT / "assets" / "routing"


def test_alert_names():
    groups = yaml.safe_load((ROOT / "assets" / "prometheus" / "rules.yml").read_text())["groups"]
    rules = [rule for group in groups for rule in group["rules"]]
    found = {(rule[kind], "is"): kind for rule in rules for kind in ("alert", "record") if kind in rule}
    facts.assert_compatible("alerts", found)


def test_java_and_go_routers():
    java = re.findall(r"^\s*(public [^{;=]+)", (ROUTING / "SaltedRouter.java").read_text(), re.MULTILINE)
    exported = r"^(package \w+|type [A-Z][^{\n]+|func (?:\([^)]*\) )?[A-Z][^{]+)"
    go = re.findall(exported, (ROUTING / "router.go").read_text(), re.MULTILINE)
    found = {(" ".join(line.split()), "is"): "Java" for line in java}
    found |= {(" ".join(line.split()), "is"): "Go" for line in go}
    facts.assert_compatible("routers", found)


def test_vectors():
    """Each released vector is pinned by a digest, so that more can be added anywhere in the file."""
    found = {}
    for section, vectors in json.loads((ROUTING / "vectors.json").read_text()).items():
        for vector in vectors:
            digest = hashlib.sha256(json.dumps(vector, sort_keys=True).encode()).hexdigest()[:12]
            found[f"{section} {digest}", "is"] = str(vector.get("name") or vector.get("key_hex"))[:60].strip()
    facts.assert_compatible("vectors", found)


def test_what_pip_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {extra: lines for extra, lines in project["optional-dependencies"].items() if extra != "dev"}
    found = {("name", "is"): project["name"], ("python", "is"): project["requires-python"]}
    found |= {(f"script {name}", "is"): target for name, target in project["scripts"].items()}
    found["extras", "has"] = words(project["optional-dependencies"])
    for extra, lines in {"plain": [], **extras}.items():
        # A package may move from an extra to the plain install, but not the other way.
        requirements = [Requirement(line) for line in (*project["dependencies"], *lines)]
        names = {requirement.name for requirement in requirements}
        names |= {
            f"{requirement.name}[{part}]" for requirement in requirements for part in requirement.extras
        }
        found[f"install {extra}", "has"] = words(names)
    facts.assert_compatible("install", found)
