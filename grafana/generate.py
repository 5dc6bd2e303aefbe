"""Writes the dashboard and the alert rules. With --check, only says whether they are current."""

import json
import sys
from pathlib import Path

import yaml
from alerts import build_rules
from dashboard import build_dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder

ROOT = Path(__file__).parents[1]


def _as_yaml(content: object) -> str:
    notice = "# Written by grafana/generate.py from grafana/alerts.py.\n"
    return notice + yaml.safe_dump(content, sort_keys=False, width=100)


def generated_files() -> dict[str, str]:
    rules = build_rules()
    resource = {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        # kube-prometheus-stack takes only rules that are labelled with its Helm release's name.
        "metadata": {"name": "memwatch", "labels": {"release": "kube-prometheus-stack"}},
        "spec": rules,
    }
    dashboard = json.loads(JSONEncoder().encode(build_dashboard()))
    for variable in dashboard["templating"]["list"]:
        for key in ("auto", "auto_count", "auto_min"):  # the SDK's, and not in Grafana's schema
            del variable[key]
    return {
        "grafana/dashboards/memwatch.json": json.dumps(dashboard, indent=2, sort_keys=True) + "\n",
        "grafana/prometheus/alerts.yml": _as_yaml(rules),
        "deploy/kubernetes/alerts.yaml": _as_yaml(resource),
    }


if __name__ == "__main__":
    for name, text in generated_files().items():
        if "--check" not in sys.argv:
            (ROOT / name).write_text(text)
        elif (ROOT / name).read_text() != text:
            sys.exit(f"{name} is out of date. Run `make dashboard`.")
