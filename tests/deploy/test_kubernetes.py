import ast
import copy
import json
import re
import subprocess

import kubernetes_validate
import pytest
import yaml

from support.commands import ROOT, skip_or_fail
from support.stack import TOOLS, find_tool, parse_options

VERSION = "1.32"
API = "lungserve-api"
MODULES = {
    "gateway.networking.k8s.io": "@kubernetes-models/gateway-api",
    "monitoring.coreos.com": "@kubernetes-models/prometheus-operator",
}
VALIDATE = """
const [module, text] = process.argv.slice(1), resource = JSON.parse(text);
new (await import(module))[resource.kind](resource).validate();
"""
# What KServe adds to a pod's fields.
KSERVE_FIELDS = ("labels", "minReplicas", "maxReplicas", "autoScaling", "deploymentStrategy")


def build_overlay(name):
    directory = ROOT / "deploy" / "kubernetes" / name
    return list(
        yaml.safe_load_all(subprocess.check_output([find_tool("kustomize"), "build", directory]))
    )


@pytest.fixture(scope="module")
def resources():
    return build_overlay("canary")


@pytest.fixture(scope="module")
def schemas():
    directory = TOOLS / "schemas"
    return (
        directory
        if directory.is_dir()
        else skip_or_fail("the schemas of tests/deploy/install-tools")
    )


def select_kind(resources, kind):
    return [item for item in resources if item["kind"] == kind]


def check_with_kserve(schemas, value, kind):
    """Walk the classes that KServe generates from its OpenAPI schema."""
    if kind.startswith("list["):
        for item in value:
            check_with_kserve(schemas, item, kind[5:-1])
    elif kind in ("str", "int", "bool"):
        assert type(value).__name__ == kind
    name = re.sub("(?<!^)(?=[A-Z])", "_", kind).lower()
    file = schemas / "kserve" / "models" / f"{name}.py"
    if file.exists():
        types, keys = (
            ast.literal_eval(re.search(name + r" = (\{.*?\})", file.read_text(), re.DOTALL)[1])
            for name in ("openapi_types", "attribute_map")
        )
        fields = {keys[name]: types[name] for name in keys}
        for key, item in value.items():
            check_with_kserve(schemas, item, fields[key])


def validate_resource(resource, schemas):
    group = resource["apiVersion"].partition("/")[0]
    if group in MODULES:
        module = f"{MODULES[group]}/{resource['apiVersion']}/{resource['kind']}"
        command = [find_tool("node"), "--input-type=module", "-e", VALIDATE, module]
        subprocess.run([*command, json.dumps(resource)], cwd=schemas, check=True)
    elif resource["kind"] == "InferenceService":
        check_with_kserve(schemas, resource, "V1beta1InferenceService")
        pod = {k: v for k, v in resource["spec"]["predictor"].items() if k not in KSERVE_FIELDS}
        validate_resource({**resource, "apiVersion": "v1", "kind": "Pod", "spec": pod}, schemas)
    else:
        kubernetes_validate.validate(resource, VERSION, strict=True)


def test_every_resource_passes_its_schema(resources, schemas):
    for resource in resources + [item for item in build_overlay("base") if item not in resources]:
        validate_resource(resource, schemas)


def test_schemas_reject_wrong_type_and_unknown_field(resources, schemas):
    route, service = (
        copy.deepcopy(select_kind(resources, k)[0]) for k in ("GRPCRoute", "InferenceService")
    )
    route["spec"]["rules"][0]["backendRefs"][0]["weight"] = "ninety"
    with pytest.raises(subprocess.CalledProcessError):
        validate_resource(route, schemas)
    service["spec"]["predictor"]["autoScaling"]["metrics"][0]["external"]["metric"]["querry"] = ""
    with pytest.raises(KeyError, match="querry"):
        validate_resource(service, schemas)


def test_predictor_selectors_ports_and_mounts_match(resources):
    predictors = [item["spec"]["predictor"] for item in select_kind(resources, "InferenceService")]
    labels = [predictor["labels"] for predictor in predictors]
    assert labels[0] != labels[1]
    services = [
        item for item in select_kind(resources, "Service") if item["spec"]["selector"] in labels
    ]
    assert [item["spec"]["selector"] for item in services] == labels
    budgets = [
        item
        for item in select_kind(resources, "PodDisruptionBudget")
        if item["metadata"]["name"] != API
    ]
    assert [item["spec"]["selector"]["matchLabels"] for item in budgets] == labels
    (route,) = select_kind(resources, "GRPCRoute")
    assert route["spec"]["parentRefs"]
    assert [(item["name"], item["port"]) for item in route["spec"]["rules"][0]["backendRefs"]] == [
        (item["metadata"]["name"], item["spec"]["ports"][0]["port"]) for item in services
    ]
    for predictor in predictors:
        (plans,), (server,) = predictor["initContainers"], predictor["containers"]
        assert plans["image"] == server["image"]
        assert parse_options(plans["args"]).device == "gpu"
        serve = parse_options(server["args"])
        assert [item["containerPort"] for item in server["ports"]] == [
            serve.port,
            serve.status_port,
        ]
        assert server["readinessProbe"]["httpGet"]["port"] == serve.status_port
        assert 0 < serve.max_bulk_in_flight < serve.max_in_flight
        mounts = {item["mountPath"] for item in server["volumeMounts"]}
        assert mounts == {f"{serve.volumes}/store", f"{serve.volumes}/state", "/tmp"}


def test_api_is_routed_authenticated_and_monitored(resources):
    parts = {item["kind"]: item for item in resources if item["metadata"]["name"].startswith(API)}
    pod = parts["Deployment"]["spec"]["template"]
    (container,), labels = pod["spec"]["containers"], pod["metadata"]["labels"]
    assert container["image"].startswith("registry.example.com/lungserve-app:")
    assert container["envFrom"][0]["configMapRef"]["name"] == parts["ConfigMap"]["metadata"]["name"]
    assert {item["name"] for item in container["env"]} == {"LUNGSERVE_TOKEN", "LUNGSERVE_API_TOKEN"}
    assert parts["Service"]["spec"]["selector"] == labels
    for kind in ("PodMonitor", "PodDisruptionBudget"):
        assert parts[kind]["spec"]["selector"]["matchLabels"] == labels
    (port,) = parts["Service"]["spec"]["ports"]
    assert container["args"][0] == "gateway"
    assert f"--port={port['targetPort']}" in container["args"]
    (rule,) = parts["HTTPRoute"]["spec"]["rules"]
    assert rule["backendRefs"] == [{"name": API, "port": port["port"]}]
    (gateway,) = select_kind(resources, "Gateway")
    ports = {listener["name"]: listener["port"] for listener in gateway["spec"]["listeners"]}
    grpc_port, http_port = (
        ports[select_kind(resources, kind)[0]["spec"]["parentRefs"][0]["sectionName"]]
        for kind in ("GRPCRoute", "HTTPRoute")
    )
    assert grpc_port != http_port
    assert parts["ConfigMap"]["data"]["LUNGSERVE_URL"].endswith(f":{grpc_port}")


def test_every_route_rule_reaches_a_stable_pod(resources):
    stable = select_kind(resources, "InferenceService")[0]["spec"]["predictor"]["labels"]
    assert stable["app.kubernetes.io/instance"] == "stable"
    reaches_stable = {
        item["metadata"]["name"]: item["spec"]["selector"].items() <= stable.items()
        for item in select_kind(resources, "Service")
    }
    for rule in select_kind(resources, "GRPCRoute")[0]["spec"]["rules"]:
        assert True in [reaches_stable[item["name"]] for item in rule["backendRefs"]]


def test_autoscaling_sums_the_pods_queue_times(resources, tmp_path):
    scaling = select_kind(resources, "InferenceService")[0]["spec"]["predictor"]["autoScaling"]
    # Pod a: 10 requests a second that wait 30 ms. Pod b: idle.
    series = [
        {"series": f'{name}{{job="triton",track="stable",pod="{pod}"}}', "values": f"0+{step}x8"}
        for name, steps in {
            "nv_inference_queue_duration_us": (150 * 30_000, 0),
            "nv_inference_request_success": (150, 0),
        }.items()
        for pod, step in zip("ab", steps, strict=True)
    ]
    # With type Value, the autoscaler would multiply the sum by the number of pods again.
    assert scaling["metrics"][0]["external"]["target"]["type"] == "AverageValue"
    query = scaling["metrics"][0]["external"]["metric"]["query"]
    check = {"expr": f"round({query})", "eval_time": "2m", "exp_samples": [{"value": 30}]}
    test = {"interval": "15s", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    subprocess.run([find_tool("promtool"), "test", "rules", tmp_path / "test.yml"], check=True)
