"""The recipes that put a bundle on a host, into a pod and into a Slurm job."""

import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from memwatch._record.reader import read_folder
from tests.deploy.test_manifests import ROOT, load
from tests.test_package import built

pytestmark = pytest.mark.fresh

JOB = {
    "apiVersion": "batch/v1",
    "kind": "Job",
    "metadata": {"name": "train"},
    "spec": {
        "template": {
            "spec": {
                "restartPolicy": "Never",
                "containers": [
                    {"name": "train", "image": "theirs", "env": [{"name": "A", "value": "b"}]}
                ],
            }
        }
    },
}


def test_make_bundle_installs_all_that_the_readers_need_and_no_torch(python, tmp_path):
    wheel, script = built(tmp_path / "dist", "wheel"), ROOT / "deploy/make-bundle"
    python.run(wheel, "opt", executable=script, PYTHON=sys.executable)
    assert not (tmp_path / "opt/lib/torch").exists()
    python.run("-S", "opt/bin/memwatch", "report", "--html", "report.html")
    assert "No watched process" in (tmp_path / "report.html").read_text()


def test_the_patch_brings_the_bundle_to_an_unchanged_job(
    python, records, tmp_path, bundle, attached
):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(JOB))
    patch = "--patch-file", ROOT / "deploy/kubernetes/bundle-patch.yaml"
    command = ["kubectl", "patch", "--local", "-f", tmp_path / "job.yaml", *patch, "-o", "yaml"]
    patched = yaml.safe_load(subprocess.check_output(command))
    kubernetes_validate.validate(patched, kubernetes_validate.utils.latest_version(), strict=True)
    pod, monitor = patched["spec"]["template"], load("deploy/kubernetes/podmonitor.yaml")["spec"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    (init,), (train,) = pod["spec"]["initContainers"], pod["spec"]["containers"]
    variables = {each["name"]: each["value"] for each in train["env"]}
    assert (train["image"], variables["A"]) == ("theirs", "b")
    port = pod["metadata"]["annotations"]["memwatch/port"]
    assert variables["MEMWATCH_LISTEN"].endswith(f":{port}")

    (volume := tmp_path / "volume").mkdir()
    (mount,) = {container["volumeMounts"][0]["mountPath"] for container in (init, train)}
    *copy, source, target = init["command"]
    source = source.replace("/opt/memwatch", str(bundle))
    subprocess.run([*copy, source, target.replace(mount, str(volume))], check=True)
    attached["PYTHONPATH"] = variables["PYTHONPATH"].replace(mount, str(volume))
    assert python.run_code("import torch", **attached).stderr == ""
    assert len(read_folder(records).entries) == 1


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"PYTHONPATH": "HOOK", "MEMWATCH": "1", "MEMWATCH_DIR": "RECORDS"}),
        (
            {"PYTHONPATH": "/my code/$(x)", "MEMWATCH": "0", "MEMWATCH_DIR": "/mine"},
            {"PYTHONPATH": "HOOK:/my code/$(x)"},
        ),
        ({"PYTHONPATH": "/a:HOOK", "MEMWATCH": "1", "MEMWATCH_DIR": "RECORDS"}, {}),
    ],
    ids=["plain", "opted_out", "inherited"],
)
def test_the_task_prolog_adds_to_a_users_variables(tmp_path, bundle, given, expected):
    def placed(text):
        return text.replace("HOOK", f"{bundle}/hook").replace("RECORDS", str(tmp_path))

    def exported(script):
        environment = {name: placed(value) for name, value in given.items()}
        output = subprocess.check_output(["/bin/sh", "-c", script], env=environment, text=True)
        return dict(line.removeprefix("export ").split("=", 1) for line in output.splitlines())

    script = (ROOT / "deploy/slurm/task-prolog").read_text().replace("/run/memwatch", str(tmp_path))
    wanted = {name: placed(value) for name, value in expected.items()}
    assert exported(script.replace("/opt/memwatch", f"'{bundle}'")) == wanted
    assert exported(script.replace("/opt/memwatch", "/nowhere")) == {}
