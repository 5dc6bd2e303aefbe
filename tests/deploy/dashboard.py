"""The generated dashboard, and its queries as Grafana would send them."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DASHBOARD = json.loads((ROOT / "grafana/dashboards/memwatch.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
QUERIES = {
    (panel["title"], target["legendFormat"]): target["expr"]
    for panel in PANELS
    for target in panel["targets"]
}


def filled_in(query, **chosen):
    variables = DASHBOARD["templating"]["list"]
    values = {v["name"]: v.get("allValue") or v.get("current", {}).get("value") for v in variables}
    values |= {"__range": "3600s", **chosen}
    return re.sub(r"\$([a-z_]+)", lambda found: values[found[1]], query)
