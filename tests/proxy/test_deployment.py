"""The files under docker/ agree with the proxy, and the alert rules fire when they should."""

import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from reranker.config import load_settings, parse_settings
from reranker.proxy.ledgers import GAUGES
from reranker.proxy.telemetry.metrics import COUNTERS, HISTOGRAMS

DOCKER = Path(__file__).parents[2] / "docker"
RULES = DOCKER / "alerts.yaml"


def test_the_manifest_probes_the_ports_that_its_settings_open():
    config, deployment, _ = yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())
    server = parse_settings(tomllib.loads(config["data"]["evenrank.toml"])).server
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"search": server.port, "admin": server.admin_port}
    assert server.host == server.admin_host == "0.0.0.0"
    assert container["readinessProbe"]["httpGet"] == {"path": "/ready", "port": "admin"}


def test_the_images_ledger_is_outside_its_read_only_settings():
    settings = load_settings(DOCKER / "settings/evenrank.toml")
    assert settings.ledger.path.is_relative_to("/var/lib/evenrank")


def test_the_rules_use_only_metrics_that_exist():
    exported = {"index_ready", "ledger_up", *(f"ledger_{name}" for name in GAUGES)}
    exported |= {f"{name}_total" for name in COUNTERS} | {f"{name}_count" for name in HISTOGRAMS}
    assert set(re.findall(r"(?<!:)evenrank_(\w+)", RULES.read_text())) <= exported


def series(name, values, **labels):
    labels = ",".join(f'{key}="{value}"' for key, value in {"index": "jobs", **labels}.items())
    return {"series": f"evenrank_{name}{{{labels}}}", "values": values}


# Each sample is a minute. Trouble starts after two hours, and the rules are read at four.
STEADY, RISING = "0+100x240", "0x120 0+100x119"
HEALTHY = [
    series("searches_total", STEADY, status="fair"),
    series("cost_of_fairness_count", STEADY, policy="default"),
]


def books(scope, owed):
    return [
        series(f"ledger_{name}", f"{value}x240", policy="default", scope=scope)
        for name, value in (("due", 100), ("owed", owed))
    ]


SHORTFALL = series("shortfall_total", "0+30x240", policy="default")
TROUBLES = {
    "nothing": (
        [series("index_ready", "1x240"), series("shortfall_total", "0+1x240", policy="default")],
        [],
    ),
    "a control arm": ([series("searches_total", RISING, status="skipped", reason="control")], []),
    "sorts": (
        [series("searches_total", "0x200 0+100x39", status="skipped", reason="sort")],
        ["CoverageFalls"],
    ),
    "faults": ([series("searches_total", "0+9x240", status="degraded")], ["DegradedSearches"]),
    "shortfall": ([SHORTFALL], ["GroupBehind"]),
    "shortfall beside small groups' books": ([SHORTFALL, *books("query", 1)], ["GroupBehind"]),
    "small groups that wait their turn": (books("query", 9), []),
    "max_cost under a ledger": ([SHORTFALL, *books("traffic", 1)], []),
    "debts": (books("traffic", 9), ["GroupBehind"]),
    "no group": ([series("missing_groups_total", RISING, policy="default")], ["GroupMissing"]),
    "no index": ([series("index_ready", "1x120 0x119")], ["IndexNotReady"]),
    "no store": ([series("ledger_up", "1x120 0x119")], ["LedgerDown"]),
}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Prometheus")
def test_each_alert_fires_for_its_trouble_and_no_other(tmp_path):
    cases = []
    for name, (inputs, alerts) in TROUBLES.items():
        firing = [{"labels": f'{{alertname="Evenrank{alert}"}}', "value": 1} for alert in alerts]
        expression = 'count by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": expression, "eval_time": "4h", "exp_samples": firing}
        case = {"name": name, "interval": "1m", "input_series": HEALTHY + inputs}
        cases.append(case | {"promql_expr_test": [check]})
    tests = tmp_path / "tests.yaml"
    tests.write_text(
        yaml.dump({"rule_files": [str(RULES)], "evaluation_interval": "4m", "tests": cases})
    )
    for command in (["check", "rules", RULES], ["test", "rules", tests]):
        done = subprocess.run(["promtool", *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
