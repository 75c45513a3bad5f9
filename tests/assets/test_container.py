"""The container file and the Kubernetes manifest, as far as they can be tested without a container engine."""

import json
import os
import shutil
import subprocess
import tempfile
import tomllib
import urllib.request
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from geowatch.config.daemon import Config
from geowatch.config.section import check
from tests.support.machine import ROOT, free_port, needs
from tests.support.waiting import until

pytestmark = pytest.mark.slow

FOLDER = ROOT / "assets" / "container"
MANIFEST = {item["kind"]: item for item in yaml.safe_load_all((FOLDER / "kubernetes.yaml").read_text())}
(CONTAINER,) = MANIFEST["StatefulSet"]["spec"]["template"]["spec"]["containers"]


def test_the_manifest_follows_kubernetes_schema_and_its_config_loads():
    for item in MANIFEST.values():
        kubernetes_validate.validate(item, "1.36", strict=True)
    misspelt = MANIFEST["Service"] | {"spec": {"selektor": {}}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, "1.36", strict=True)
    config = check(Config, tomllib.loads(MANIFEST["ConfigMap"]["data"]["exporter.toml"]), None)
    assert str(config.http.token_file.parent) in [mount["mountPath"] for mount in CONTAINER["volumeMounts"]]


def test_prometheus_accepts_the_scrape_config():
    needs("promtool")
    subprocess.run(["promtool", "check", "config", FOLDER / "prometheus.yml"], check=True)


def build(root, port):
    """Follow the container file under `root`, and return its user and command."""
    steps, arguments = {}, {}
    for line in (FOLDER / "Containerfile").read_text().splitlines():
        for path in ("/opt/geowatch", "/etc/geowatch", "/src"):
            line = line.replace(path, f"{root}{path}")
        step, _, rest = line.replace("0.0.0.0:10190", f"127.0.0.1:{port}").partition(" ")
        steps[step] = rest
        if step == "ARG":
            arguments.update([rest.split("=")])
        elif step == "WORKDIR":
            Path(rest).mkdir()
        elif step == "COPY" and not rest.startswith("--from"):
            subprocess.run(
                ["cp", "-r", *rest.split()[:-1], Path(steps["WORKDIR"], rest.split()[-1])],
                cwd=ROOT,
                check=True,
            )
        elif step == "RUN":
            # The system's Python, since another user may have no access to the one that runs the tests.
            variables = os.environ | arguments | {"PATH": os.defpath, "PYTHONPATH": ""}
            subprocess.run(rest, shell=True, cwd=steps["WORKDIR"], env=variables, check=True)
    shutil.rmtree(steps["WORKDIR"])
    return int(steps["USER"].partition(":")[0]), [*json.loads(steps["ENTRYPOINT"]), *json.loads(steps["CMD"])]


@pytest.mark.timeout(900)
def test_the_entry_point_runs_as_another_user_on_a_read_only_tree(redis, name, request):
    root, port = Path(tempfile.mkdtemp()), free_port()
    request.addfinalizer(lambda: shutil.rmtree(root))
    request.addfinalizer(lambda: subprocess.run(["chmod", "-R", "u+w", root], check=True))
    user, command = build(root, port)
    config = root / "etc/geowatch/exporter.toml"
    config.parent.mkdir(parents=True)
    for topic in (name, f"{name}.added"):
        redis.create_topic(topic, 1)
    config.write_text(f'{redis.config}[[streams]]\ntopic = "{name}"\n')
    subprocess.run(["chmod", "-R", "a+rX,a-w", root], check=True)

    def get(path):
        assert process.poll() is None
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{port}{path}", timeout=60) as reply:
                return reply.read().decode()
        except OSError:
            return ""

    identity = {"user": user, "group": user, "extra_groups": []} if os.geteuid() == 0 else {}
    with subprocess.Popen(command, **identity, cwd="/", env={}) as process:
        try:
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                until(lambda probe=probe: get(CONTAINER[probe]["httpGet"]["path"]))
            # Kubernetes replaces a ConfigMap's file, and sends no signal.
            config.parent.chmod(0o755)
            replacement = config.with_suffix(".new")
            replacement.write_text(f'{config.read_text()}[[streams]]\ntopic = "{name}.added"\n')
            replacement.chmod(0o444)
            replacement.replace(config)
            until(lambda: f'topic="{name}.added"' in get("/metrics"))
        finally:
            process.terminate()
    assert process.returncode == 0
