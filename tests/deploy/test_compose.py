"""Static checks of the Compose files and the Dockerfile, and the images' install commands."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from lungserve_cli.commands.check import is_example_enabled
from lungserve_deploy.triton_process import reserve_port
from support.commands import ROOT, run_lungserve
from support.stack import CPU, NETWORK, get_command, load_compose, parse_options

VARIANTS = [(), (CPU,), (NETWORK,), (CPU, NETWORK)]
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", "")


def get_stage(target):
    return next(part for part in DOCKERFILE.split("\nFROM ") if f" AS {target}\n" in part)


@pytest.mark.parametrize("overrides", VARIANTS)
def test_every_service_is_confined_and_has_a_health_check(overrides):
    services = load_compose(*overrides, LUNGSERVE_HOST="node")
    for name, service in services.items():
        assert service["read_only"]
        assert service["cap_drop"] == ["ALL"]
        assert not service["user"].startswith("0")
        assert service["logging"]["options"]["max-size"]
        assert "docker.sock" not in json.dumps(service)
        assert service.get("pull_policy") == "never" or re.search(r":v?\d+\.\d+", service["image"])
        if name not in ("secrets", "plans", "check", "rollout"):
            assert service["healthcheck"]["test"]
            assert service["restart"] == "unless-stopped"
        if name in ("gateway", "demo", "loadtest"):
            assert service["depends_on"]["triton"]["condition"] == "service_healthy"
        has_gpu = name in ("plans", "triton", "rollout") and CPU not in overrides
        assert ("deploy" in service) == has_gpu
    opened = {
        (name, port["target"])
        for name, service in services.items()
        for port in service.get("ports", [])
        if port.get("host_ip") != "127.0.0.1"
    }
    assert opened == ({("triton", 8443), ("https", 7443)} if NETWORK in overrides else set())
    writable = [
        volume["source"] for volume in services["triton"]["volumes"] if "read_only" not in volume
    ]
    assert writable == ["state"]


def test_documented_gpu_override_replaces_the_default_device(tmp_path):
    manual = (ROOT / "docs" / "deployment.md").read_text()
    (tmp_path / "gpu.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    services = load_compose(tmp_path / "gpu.yaml").values()
    resources = [service["deploy"]["resources"] for service in services if "deploy" in service]
    expected = [{"driver": "nvidia", "device_ids": ["1"], "capabilities": ["gpu"]}]
    assert [resource["reservations"]["devices"] for resource in resources] == [expected] * 3


def test_only_the_network_override_requires_a_variable():
    assert load_compose()
    with pytest.raises(ValueError, match="LUNGSERVE_HOST"):
        load_compose(NETWORK)


@pytest.mark.parametrize("overrides", VARIANTS[:2])
def test_every_command_parses(overrides):
    for name, service in load_compose(*overrides).items():
        if service["image"].startswith("lungserve-"):
            _, *words = get_command(service, *(["xray", "2"] if name == "rollout" else []))
            assert parse_options(words)


@pytest.mark.parametrize("name", ["plans", "rollout", "check"])
def test_one_variable_turns_the_example_off(name, monkeypatch):
    for variables in ({}, {"LUNGSERVE_EXAMPLE": "off"}):
        service = load_compose(**variables)[name]
        monkeypatch.setenv("LUNGSERVE_EXAMPLE", service["environment"]["LUNGSERVE_EXAMPLE"])
        _, *words = get_command(service, *(["xray", "2"] if name == "rollout" else []))
        assert is_example_enabled(parse_options(words).no_example) == (not variables)


def test_each_image_has_one_builder_and_owns_its_volumes():
    services = load_compose().values()
    builders = [service for service in services if "build" in service]
    targets = {service["image"]: service["build"]["target"] for service in builders}
    assert len(targets) == len(builders)
    for service in services:
        mounts = [volume for volume in service.get("volumes", []) if volume["type"] == "volume"]
        for text in (*service.get("environment", {}).values(), *get_command(service)):
            for path in re.findall(r"/secrets/\w+", text):
                assert path in [volume["target"] for volume in mounts]
        if service.get("pull_policy") == "never":
            owned = re.search(
                "install -d -o 1000 -g 1000 (.*)", get_stage(targets[service["image"]])
            )
            assert {volume["target"] for volume in mounts} <= set(owned[1].split())
        for volume in service.get("volumes", []):
            assert volume["type"] == "volume" or (ROOT / volume["source"]).exists()


def install_image_environment(tmp_path, stage, extras=""):
    """Run the `uv` commands of a Dockerfile stage on the files that .dockerignore admits."""
    context, environment = tmp_path / "context", tmp_path / "environment"
    context.mkdir()
    for path in re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, context / path)
    for line in re.findall(r"\buv (?:venv|pip)[^&\n]*", get_stage(stage)):
        line = line.replace("3.14", sys.executable).replace("/opt/lungserve", str(environment))
        line = line.replace("$EXTRAS", extras)
        subprocess.run([sys.executable, "-m", *shlex.split(line), "-q"], cwd=context, check=True)
    assert not list(environment.glob("lib/*/site-packages/pylibjpeg_libjpeg*"))
    return environment


def test_server_image_clears_nvidias_pythonpath_before_it_runs_python():
    instructions = re.findall(r"^[A-Z]+ .*", get_stage("server"), re.MULTILINE)
    assert instructions[0] == "ENV PYTHONPATH="
    assert (
        f"TRITON_IMAGE={load_compose()['secrets']['build']['args']['TRITON_IMAGE']}" in DOCKERFILE
    )


@pytest.mark.parametrize(("builder", "command"), [("gateway", "demo"), ("loadtest", "loadtest")])
def test_app_image_install_has_its_commands_libraries(tmp_path, builder, command):
    extras = load_compose()[builder]["build"]["args"]["EXTRAS"]
    environment = install_image_environment(tmp_path, "app-build", extras)
    # No server listens at a reserved port, so the command imports its libraries, then exits.
    with reserve_port() as port:
        arguments = command, "--url", f"127.0.0.1:{port}"
        result = run_lungserve(*arguments, command=environment / "bin/lungserve", expect=3)
    assert "not installed" not in result.stderr


def test_server_image_install_runs_its_commands(tmp_path, triton):
    environment = install_image_environment(tmp_path, "server")
    command = environment / "bin" / "lungserve"
    run_lungserve("stack", "secrets", "--folder", tmp_path, command=command, expect=0)
    run_lungserve("check", "--url", triton.url, command=command, expect=0)
    result = run_lungserve("rollout", "xray", 2, "--volumes", tmp_path, command=command, expect=1)
    assert "docker compose run --rm rollout" in result.stderr
    assert list(environment.glob("lib/*/site-packages/lungserve_deploy/stack/nginx.conf"))


def test_grafana_finds_its_data_source_and_dashboard():
    grafana = load_compose()["grafana"]
    directory = ROOT / "deploy" / "grafana"
    (source,) = yaml.safe_load((directory / "datasources.yml").read_text())["datasources"]
    (provider,) = yaml.safe_load((directory / "providers.yml").read_text())["providers"]
    mounts = {volume["target"]: volume["source"] for volume in grafana["volumes"]}
    dashboard = json.loads(
        (ROOT / mounts[provider["options"]["path"]] / "lungserve.json").read_bytes()
    )
    used = {panel["datasource"]["uid"] for panel in dashboard["panels"] if "targets" in panel}
    assert used == {source["uid"]}
    assert "GF_SECURITY_ADMIN_PASSWORD__FILE" in grafana["environment"]
