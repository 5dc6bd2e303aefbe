"""`memwatch plan`, on whole jobs. Each start of a job imports torch, so each test checks much."""

import json
import signal
import sys

import pytest
from click.testing import CliRunner

from memwatch._cli.plan import plan as plan_command
from tests.plan import jobs
from tests.support import LONG, MiB, eventually, free_port

pytestmark = pytest.mark.preload("torch._dynamo")


def run_plan(python, *job, options=(), launcher=(), status=0):
    command = [sys.executable, *launcher, jobs.__file__, *job]
    done = python.run("-m", "memwatch", "plan", *options, "--", *command, status=status)
    assert [*python.strays()] == []
    return done


def options_of(done):
    return {" + ".join(each["changes"]): each for each in json.loads(done.stdout)["options"]}


def real_peak(python, *job):
    return int(python.run(jobs.__file__, *job).stdout.split()[-1])


def is_near(option, real_bytes, share=0.03):
    return option["peak_allocated_bytes"] == pytest.approx(real_bytes, rel=share)


def contents(folder):
    return {p: p.is_file() and (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*")}


def test_a_job_that_saves_at_every_step_keeps_its_files(python, tmp_path):
    real_bytes = real_peak(python, "saver", "batch=24")
    before = contents(tmp_path)
    done = run_plan(python, "saver", options=["--json", "--batch", 24, "--gpu", real_bytes // 5])
    assert contents(tmp_path) == before
    plan = json.loads(done.stdout)
    options = plan.pop("options")
    shape = {"batch": 24, "length": 80}
    assert plan == {"version": 1, "device": "cpu", "limit_bytes": real_bytes // 5, **shape}
    assert [*options[0]] == ["changes", "peak_allocated_bytes", "fits", "largest_batch"]
    assert is_near(options[0], real_bytes)
    assert [option["fits"] for option in options] == [False] * 7 + [True]
    assert options[-1]["changes"] == ["checkpointing", "chunked loss"]
    assert "Lengths vary, and 80 is the longest in its 4 batches." in done.stderr
    assert "Trying the job with checkpointing" in done.stderr


def test_peft_under_the_trainer(python, tmp_path):
    real_bytes = real_peak(python, "trainer", "checkpointing=1")
    before = contents(tmp_path)
    # Here the Trainer's module is the first to import torch.
    first = "from transformers import Trainer; import runpy, sys; del sys.argv[0]"
    launcher = ["-c", f"{first}; runpy.run_path(sys.argv[0], run_name='__main__')"]
    text = run_plan(python, "trainer", options=["--gpu", "1GiB"], launcher=launcher).stdout
    assert contents(tmp_path) == before
    (row,) = (line.split() for line in text.splitlines() if line.startswith("  checkpointing  "))
    assert row[2:4] == ["MiB", "yes"]
    assert float(row[1]) * MiB == pytest.approx(real_bytes, rel=0.03)
    assert "Set gradient_checkpointing=True in TrainingArguments." in text
    assert "peft keeps its adapters in fp32" in " ".join(text.split())


def test_lightning_with_epochs_that_end_within_a_step(python, tmp_path):
    real_bytes = real_peak(python, "accumulating")  # the same, and saves an import of Lightning
    (tmp_path / "out").mkdir()
    (tmp_path / "out/epoch=0-step=1.ckpt").write_text("an earlier run's")
    before = contents(tmp_path)
    text = run_plan(python, "lightning").stdout
    assert contents(tmp_path) == before
    assert text.startswith("At batch 8 and length 40, the job has a peak of ")
    assert float(text.split()[12]) * MiB == pytest.approx(real_bytes, rel=0.03)
    assert 'Pass precision="bf16-true" to the Trainer.' in text


def test_two_ranks_under_torchrun_and_their_sharding_against_fsdp2(python):
    def real_peak_of_ranks(*settings):
        ranks = python.run_ranks(jobs.__file__, "ranks", *settings)
        return max(int(rank.stdout.split()[-1]) for rank in ranks)

    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    options = options_of(run_plan(python, "ranks", options=["--json"], launcher=torchrun))
    assert is_near(options[""], real_peak_of_ranks())
    assert is_near(options["sharding"], real_peak_of_ranks("is_sharded=1"), 0.10)


@pytest.mark.parametrize("batch", [pytest.param(512, marks=LONG)])
def test_a_real_job_that_ends_too_soon_is_started_again(python, batch):
    done = run_plan(python, "brief", options=["--json", "--batch", batch])
    assert "Starting the job again" in done.stderr
    assert json.loads(done.stdout)["length"] is None
    assert is_near(options_of(done)[""], real_peak(python, "brief", f"batch={batch}"))
    assert options_of(done)[""]["fits"] is None


def test_a_job_whose_steps_are_not_all_alike(python):
    done = run_plan(python, "irregular", options=["--json"])
    assert is_near(options_of(done)[""], real_peak(python, "irregular"))


def test_a_samplers_own_batches_give_the_size_though_it_is_not_the_first_axis(python):
    done = run_plan(python, "time_major", options=["--json", "--batch", 24])
    assert json.loads(done.stdout)["length"] == 60
    assert is_near(options_of(done)[""], real_peak(python, "time_major", "batch=24"))
    assert "is taken to be" not in done.stderr


def test_a_job_that_joins_its_samples_is_planned_by_its_length(python):
    error = run_plan(python, "joined", options=["--batch", 16], status=1).stderr
    assert "Plan it by its length." in error
    done = run_plan(python, "joined", options=["--json", "--length", 16 * 40])
    assert is_near(options_of(done)[""], real_peak(python, "joined", "batch=16"))


def test_a_job_that_skips_batches_of_other_sizes_is_told_so(python):
    assert "seems to skip batches" in run_plan(python, "skipping", status=1).stderr


def test_a_job_with_no_dataloader_gets_its_peak_and_no_plan(python):
    done = run_plan(python, "no_loader", options=["--json"], status=1)
    assert done.stdout == ""
    assert "draw no batches from a DataLoader" in done.stderr
    assert "its peak so far was 1." in done.stderr
    assert "memwatch.plan(step, batch)" in done.stderr


def test_a_job_with_no_room_for_its_gradients_or_its_optimizers_state(python, cuda):
    option = options_of(run_plan(python, "limited", "mib=130", options=["--json"]))[""]
    assert (option["fits"], option["largest_batch"]) == (False, 0)
    assert is_near(option, real_peak(python, "limited", "mib=1000"))


def test_a_job_whose_weights_do_not_fit_is_told_so(python, cuda):
    error = run_plan(python, "limited", "mib=40", status=1).stderr
    assert "its weights alone may not fit" in error
    assert "torch can have 40.00 MiB" in error
    assert "The 8,388,608 weights so far take 64.00 MiB, or 16.00 MiB in bfloat16." in error


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_however_the_planner_ends_it_leaves_nothing(python, tmp_path, number):
    (scratch := tmp_path / "tmp").mkdir()
    script = "trap '' INT TERM; (setsid sleep 300 &); touch started; sleep 300; touch went-on"
    process = python.start("-m", "memwatch", "plan", "--", "sh", "-c", script, TMPDIR=scratch)
    eventually((tmp_path / "started").exists)
    process.send_signal(number)
    assert python.finish(process, status=-number).stdout == ""
    eventually(lambda: not [*python.strays()])
    assert [*scratch.iterdir()] == []
    assert not (tmp_path / "went-on").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "Cannot run no-such-program: No such file or directory."),
        (["true"], "ended with no training step"),
        (
            ["sh", "-c", "echo no data here; exit 3"],
            "It ended with status 3.\nIts last output:\nno",
        ),
        ([sys.executable, "-c", "1 / 0"], "first training step. ZeroDivisionError: division by"),
    ],
)
def test_a_command_that_does_not_train(python, command, message):
    assert message in python.run("-m", "memwatch", "plan", "--", *command, status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Missing argument 'COMMAND...'"),
        ("--gpu lots true", "use a size such as"),
        ("--gpu 24 true", "Give a unit, as in 24GiB"),
        ("--batch 0 true", "'--batch': 0 is not in the range"),
        ("--length -1 true", "'--length': -1 is not in the range"),
        ("--ranks two true", "'--ranks': 'two' is not a valid"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    result = CliRunner().invoke(plan_command, arguments.split())
    assert result.exit_code == 2
    assert message in result.output
