"""Each alert fires on its own fault and on no other, in `promtool`'s simulation."""

import subprocess

import pytest
import yaml

from support.commands import ROOT
from support.stack import find_tool

RULES = ROOT / "deploy" / "prometheus" / "alerts.yml"
XRAY = 'modality="xray",version="1"'
STAGE = f'{XRAY},stage="ill"'
MINUTES = 80

# A series is a constant, or a counter given by its increase per minute as "+n".
HEALTHY = {
    'up{job="triton"}': "1",
    'up{job="gateway"}': "1",
    'nv_inference_request_success{model="xray"}': "+600",
    'nv_inference_request_failure{model="xray",reason="BACKEND"}': "+1",
    'lungserve_admission_rejections_total{priority="interactive"}': "+1",
    'lungserve_admission_rejections_total{priority="bulk"}': "+600",
    'nv_inference_queue_duration_us{model="xray"}': "+600000",
    'nv_inference_request_summary_us{model="xray",quantile="0.99"}': "20000",
    'nv_gpu_memory_used_bytes{gpu_uuid="a"}': "50",
    'nv_gpu_memory_total_bytes{gpu_uuid="a"}': "100",
    "lungserve_predictions_total": "+100",
    'lungserve_refusals_total{kind="not_applicable"}': "+3",
    'lungserve_errors_total{kind="timeout"}': "+0",
    'lungserve_http_request_seconds_bucket{status="200",le="1.0"}': "+100",
    'lungserve_http_request_seconds_bucket{status="200",le="10.0"}': "+100",
    'lungserve_http_request_seconds_bucket{status="200",le="+Inf"}': "+100",
    f'lungserve_score_bucket{{{STAGE},le="0.5"}}': "+45",
    f"lungserve_score_count{{{STAGE}}}": "+100",
    f'lungserve_card_score_share{{{STAGE},le="0.5"}}': "0.5",
    f'lungserve_novelty_bucket{{{XRAY},le="0.5"}}': "+85",
    f"lungserve_novelty_count{{{XRAY}}}": "+100",
    f'lungserve_card_novelty_share{{{XRAY},le="0.5"}}': "0.8",
    'lungserve_pacs_spool_oldest_seconds{folder="failed"}': "99999",
    "lungserve_pacs_spool_bytes": "10",
    "lungserve_pacs_spool_limit_bytes": "100",
}
FAULTS = [
    (None, {}),
    # Idle: nothing divides by zero into an alert.
    (None, {name: "+0" for name, value in HEALTHY.items() if "+" in value}),
    # Too few cases to call it drift.
    (
        None,
        {
            f'lungserve_score_bucket{{{STAGE},le="0.5"}}': "+0",
            f"lungserve_score_count{{{STAGE}}}": "+1",
        },
    ),
    ("TritonDown", {'up{job="triton"}': "0"}),
    ("TritonDown", {'up{job="triton"}': "_"}),
    ("GatewayDown", {'up{job="gateway"}': "0"}),
    ("InferenceErrors", {'nv_inference_request_failure{model="xray",reason="BACKEND"}': "+20"}),
    ("Overloaded", {'lungserve_admission_rejections_total{priority="interactive"}': "+20"}),
    ("GatewayErrors", {'lungserve_errors_total{kind="timeout"}': "+5"}),
    ("Queueing", {'nv_inference_queue_duration_us{model="xray"}': "+90000000"}),
    ("SlowInference", {'nv_inference_request_summary_us{model="xray",quantile="0.99"}': "2000000"}),
    ("SlowApi", {'lungserve_http_request_seconds_bucket{status="200",le="1.0"}': "+50"}),
    ("GpuMemory", {'nv_gpu_memory_used_bytes{gpu_uuid="a"}': "95"}),
    ("RefusalsRising", {'lungserve_refusals_total{kind="not_applicable"}': "+30"}),
    ("ScoreDrift", {f'lungserve_score_bucket{{{STAGE},le="0.5"}}': "+90"}),
    ("NoveltyDrift", {f'lungserve_novelty_bucket{{{XRAY},le="0.5"}}': "+40"}),
    ("PacsDown", {'up{job="pacs"}': "0"}),
    ("PacsDown", {'up{job="pacs"}': "1 1 1 stale"}),
    ("PacsBacklog", {'lungserve_pacs_spool_oldest_seconds{folder="outbox"}': "1000"}),
    ("PacsSpoolFilling", {"lungserve_pacs_spool_bytes": "90"}),
    ("PacsSpoolFilling", {'lungserve_pacs_instances_total{outcome="spool_full"}': "+1"}),
    ("PacsInputFailed", {'lungserve_pacs_inputs_total{outcome="failed"}': "+1"}),
    ("PacsRefusesResults", {'lungserve_pacs_deliveries_total{outcome="refused"}': "+1"}),
    ("HistoryNotRecording", {'lungserve_history_writes_total{outcome="failed"}': "+1"}),
]


def expand_series(value):
    if value.startswith("+"):
        return f"0{value}x{MINUTES}"
    return f"{value}+0x{MINUTES}" if value[-1].isdigit() else value


def test_every_alert_has_a_case():
    groups = yaml.safe_load(RULES.read_text())["groups"]
    names = {rule.get("alert") for group in groups for rule in group["rules"]}
    assert names == {alert for alert, _ in FAULTS}


@pytest.mark.parametrize(("alert", "changes"), FAULTS)
def test_fault_fires_only_its_alert(alert, changes, tmp_path):
    series = [
        {"series": name, "values": expand_series(value)}
        for name, value in (HEALTHY | changes).items()
    ]
    check = {
        "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(
        yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]})
    )
    subprocess.run([find_tool("promtool"), "test", "rules", tmp_path / "test.yml"], check=True)
