"""The patch leaves a pod as admissible, as schedulable and as safe from eviction as it was."""

import re

from memwatch._settings import parse_settings
from tests.deploy.test_manifests import load

POD = load("deploy/kubernetes/bundle-patch.yaml")["spec"]["template"]
((INIT,), (TRAIN,)) = POD["spec"]["initContainers"], POD["spec"]["containers"]


def test_a_guaranteed_pod_stays_so_and_passes_a_quota():
    assert INIT["resources"]["limits"].keys() == {"cpu", "memory"}
    assert INIT["resources"]["requests"] == INIT["resources"]["limits"]


def test_the_copy_meets_the_restricted_profile_whatever_the_pod_sets():
    context = INIT["securityContext"]
    assert context["runAsNonRoot"]
    assert context["runAsUser"] > 0
    assert context["seccompProfile"] == {"type": "RuntimeDefault"}
    assert context["allowPrivilegeEscalation"] is False
    assert context["capabilities"] == {"drop": ["ALL"]}


def test_it_declares_no_port_and_is_scraped_all_the_same():
    assert "ports" not in INIT | TRAIN  # under hostNetwork, each would become a host port
    labels = {"__meta_kubernetes_pod_ip": "10.0.0.7"} | {
        "__meta_kubernetes_pod_annotation_" + re.sub(r"\W", "_", name): value
        for name, value in POD["metadata"]["annotations"].items()
    }
    endpoints = load("deploy/kubernetes/podmonitor.yaml")["spec"]["podMetricsEndpoints"]
    ((keep, address, drop),) = (each["relabelings"] for each in endpoints if "port" not in each)

    def matched(rule, labels):
        values = (labels.get(name, "") for name in rule["sourceLabels"])
        return re.fullmatch(rule["regex"], ";".join(values))

    assert (keep["action"], bool(matched(keep, labels)), matched(keep, {})) == ("keep", True, None)
    _, port = parse_settings({each["name"]: each["value"] for each in TRAIN["env"]}).listen
    target = matched(address, labels).expand(address["replacement"].replace("$", "\\"))
    assert (address["targetLabel"], target) == ("__address__", f"10.0.0.7:{port}")
    assert drop == {"action": "labeldrop", "regex": "container"}
