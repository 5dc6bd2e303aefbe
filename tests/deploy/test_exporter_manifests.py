"""What kube-prometheus-stack, NVIDIA's runtime and Compose need of the exporter's files."""

import os
import sys
from pathlib import Path

import pytest

from tests.deploy.test_manifests import SERVICES, load
from tests.support import eventually, scrape


@pytest.mark.parametrize("name", ["podmonitor", "alerts"])
def test_kube_prometheus_stack_would_select_it(name):
    labels = load(f"deploy/kubernetes/{name}.yaml")["metadata"]["labels"]
    assert labels == {"release": "kube-prometheus-stack"}


def test_the_daemonset_names_its_node_and_may_monitor_mig_without_being_root():
    (exporter,) = load("deploy/kubernetes/daemonset.yaml")["spec"]["template"]["spec"]["containers"]
    variables = {variable["name"]: variable for variable in exporter["env"]}
    assert variables["NODE_NAME"]["valueFrom"] == {"fieldRef": {"fieldPath": "spec.nodeName"}}
    assert variables["NVIDIA_MIG_MONITOR_DEVICES"]["value"] == "all"
    security = exporter["securityContext"]
    assert security["capabilities"] == {"drop": ["ALL"], "add": ["SYS_ADMIN"]}
    assert (security["runAsNonRoot"], security["allowPrivilegeEscalation"]) == (True, False)


@pytest.mark.stand_in
def test_compose_labels_the_gpus_with_the_hosts_name(python, tmp_path):
    exporter = load("deploy/docker/gpu.yml")["services"]["exporter"]
    (mount,) = exporter["volumes"]
    assert mount["source"] == "/etc/hostname"
    (tmp_path / "hostname").write_text("node17\n")
    shell, *arguments = (
        word.replace("$$", "$").replace(mount["target"], "hostname").replace("0.0.0.0", "127.0.0.1")
        for word in exporter["entrypoint"] + SERVICES["exporter"]["command"]
    )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    server = python.start(*arguments, "--port", 0, executable=shell, PATH=path, HOSTNAME=None)
    *_, folder, _, url = server.stdout.readline().split()
    assert folder == SERVICES["exporter"]["command"][-1]
    names = eventually(lambda: {s.labels["hostname"] for s in scrape(url) if "_gpu_" in s.name})
    assert names == {"node17"}
