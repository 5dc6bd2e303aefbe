"""MEMWATCH_LISTEN."""

import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from memwatch._exporter.daemon import wait_for_jobs
from tests.support import eventually, free_port, needs_command, scrape, start_server, warnings_in

RANK = """
import ctypes, torch
kept = torch.empty(99)
print("ready")
if input() == "hold the GIL":
    print("stuck"); ctypes.PyDLL(None).pause()
"""


@pytest.fixture
def port():
    return free_port()


def states(port):
    with suppress(OSError):
        samples = scrape(f"http://127.0.0.1:{port}/metrics")
        return {s.labels["rank"]: s.value for s in samples if s.name == "memwatch_process_up"}


def servers(python):
    found = []
    for pid in python.strays():
        with suppress(OSError):
            found += [pid] * (b"_exporter.daemon" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return found


def start_ranks(python, port, count, **variables):
    ranks = [
        python.start_code(RANK, MEMWATCH_LISTEN=port, RANK=n, **variables) for n in range(count)
    ]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * count
    return ranks


def test_eight_ranks_stay_visible_on_one_port_whatever_becomes_of_any(python, port):
    ranks = start_ranks(python, port, 8)
    expected = {str(number): 1 for number in range(8)}
    eventually(lambda: states(port) == expected)
    (server,) = servers(python)
    print("hold the GIL", file=ranks[7].stdin, flush=True)
    assert ranks[7].stdout.readline() == "stuck\n"
    for number in range(7):
        if number == 3:
            os.kill(server, signal.SIGKILL)
            eventually(lambda: servers(python) not in ([], [server]))
        ranks[number].kill()
        expected[str(number)] = 0
        eventually(lambda: states(port) == expected)
    assert [rank.stderr.read() for rank in ranks[:7]] == [""] * 7


def test_the_last_jobs_end_is_served_and_then_the_port_is_there_for_the_asking(python, port):
    python.run_code("import torch; torch.empty(99)", MEMWATCH_LISTEN=port, RANK=0)
    eventually(lambda: states(port) == {"0": 0})
    _, url = start_server(python, "--port", port)
    assert url == f"http://127.0.0.1:{port}/metrics"
    eventually(lambda: servers(python) == [])


def test_a_port_that_something_else_owns_costs_one_warning(python, device):
    code = f"import torch; print(len(torch.empty(99, device='{device}')))"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = python.run_code(code, MEMWATCH_LISTEN=taken.getsockname()[1])
    assert done.stdout == "99\n"
    (line,) = warnings_in(done.stderr)
    assert "Address already in use" in line


def test_a_port_that_serves_another_folder_is_something_elses(python, port, tmp_path):
    start_ranks(python, port, 1)
    done = python.run_code("import torch", MEMWATCH_LISTEN=port, MEMWATCH_DIR=tmp_path / "other")
    assert "Address already in use" in done.stderr


def test_it_binds_loopback_and_loads_no_torch(python, port):
    start_ranks(python, port, 1)
    eventually(lambda: states(port))
    (server,) = servers(python)
    assert "libtorch" not in Path(f"/proc/{server}/maps").read_text()
    assert f" 0100007F:{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


def test_the_job_has_no_new_child_and_its_own_metrics_are_untouched(python, port, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "own").mkdir()
    (tmp_path / "own/gzip.py").write_text("raise SystemExit")
    code = f"""
        import gzip, os, sys
        sys.path.insert(0, "own")
        import torch
        kept = torch.empty(99)
        assert "prometheus_client" not in sys.modules
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = "{tmp_path}/theirs"
        import prometheus_client
        prometheus_client.Counter("requests", "").inc()
        assert b"memwatch" not in prometheus_client.generate_latest()
        try:
            os.wait()
        except ChildProcessError:
            print(os.getpid())
    """
    pid = int(python.run_code(code, MEMWATCH_LISTEN=port, RANK=0).stdout)
    eventually(lambda: states(port) == {"0": 0})
    assert os.listdir(tmp_path / "theirs") == [f"counter_{pid}.db"]


def test_a_server_that_cannot_run_costs_one_warning(python, port):
    code = "import sys; sys.executable = '/bin/false'; import torch; input()"
    job = python.start_code(code, MEMWATCH_LISTEN=port)
    assert "Its server keeps ending" in job.stderr.readline()
    job.stdin.write("\n")
    assert python.finish(job).stderr == ""


def test_the_server_ends_a_while_after_its_last_job(tmp_path, port):
    with socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX) as claim:
        with socket.socket(socket.AF_UNIX) as job:
            job.connect(claim.getsockname())
            server = threading.Thread(target=wait_for_jobs, args=[claim, port, 0.05], daemon=True)
            server.start()
            server.join(0.3)
            assert server.is_alive()
        eventually(lambda: not server.is_alive())


def test_the_port_of_torch_distributed_is_left_to_it(python, port):
    code = "import torch; torch.distributed.init_process_group('gloo', rank=0, world_size=1)"
    done = python.run_code(code, MEMWATCH_LISTEN=port, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    (line,) = warnings_in(done.stderr)
    assert "MASTER_PORT" in line


def tell(job, line=""):
    print(line, file=job.stdin, flush=True)


def replace_the_server(python, port):
    eventually(lambda: states(port))
    (server,) = servers(python)
    os.kill(server, signal.SIGKILL)
    eventually(lambda: servers(python) not in ([], [server]) and states(port))


PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}


@pytest.mark.stand_in
@pytest.mark.parametrize("is_first", [True, False], ids=["before_torch", "after_torch"])
@pytest.mark.parametrize("library", PATCHES)
@pytest.mark.fresh
def test_a_job_of_green_threads_is_served_copied_and_reported(
    python, port, tmp_path, library, is_first
):
    opening = "; ".join([PATCHES[library], "import torch"][:: 1 if is_first else -1])
    code = f"""
        import faulthandler; faulthandler.dump_traceback_later(90, exit=True)
        {opening}
        import time
        kept = torch.empty(99, device="cuda")
        time.sleep(0.1)
        print("ready"), input()  # which lets no greenlet run
        try:
            torch.empty(1 << 48, device="cuda")
        except torch.OutOfMemoryError:
            print("done")
    """
    job = python.start_code(code, MEMWATCH_LISTEN=port, MEMWATCH_REPORT_DIR="lasting", RANK=0)
    assert job.stdout.readline() == "ready\n"
    replace_the_server(python, port)
    eventually(lambda: list(tmp_path.glob("lasting/*.record")))
    tell(job)
    done = python.finish(job)
    assert (done.stdout, warnings_in(done.stderr)) == ("done\n", [])
    assert "Verdict: too large" in done.stderr


@pytest.mark.stand_in
@pytest.mark.fresh
def test_gunicorn_with_gevent_and_a_preloaded_model(python, port, tmp_path):
    (tmp_path / "app.py").write_text(
        "import torch\n"
        "def app(environ, start):\n"
        "    start('200 OK', [])\n"
        "    return [b'length %d' % len(torch.empty(99, device='cuda'))]\n"
    )
    address = f"127.0.0.1:{free_port()}"
    options = "-k", "gevent", "--preload", "--bind", address, "app:app"
    job = python.start("-m", "gunicorn", *options, MEMWATCH_LISTEN=port, RANK=0, HOME=tmp_path)
    assert any("Booting worker" in line for line in job.stderr)
    for _ in range(2):
        assert [sample.value for sample in scrape(f"http://{address}")] == [99]
    eventually(lambda: states(port) == {"0": 1})


@pytest.mark.stand_in
def test_a_daemon_that_reuses_every_descriptor_keeps_its_bytes_and_is_served(python, port):
    code = """
        import os, socket, torch
        os.closerange(3, 1000)
        ends = [end for _ in range(20) for end in socket.socketpair()]
        [end.sendall(b"hello") for end in ends]
        kept = torch.empty(99, device="cuda")
        print("ready"), input()
        print({end.recv(9) for end in ends})
    """
    job = python.start_code(code, MEMWATCH_LISTEN=port, RANK=0)
    assert job.stdout.readline() == "ready\n"
    replace_the_server(python, port)
    tell(job)
    done = python.finish(job)
    assert (done.stdout, done.stderr) == ("{b'hello'}\n", "")


WAITS_FOR_ITS_CHILDREN = """
import os, signal, torch, memwatch
signals = []
signal.signal(signal.SIGCHLD, lambda *_: signals.append(1))
os.environ["MEMWATCH_LISTEN"] = os.environ["PORT"]
memwatch.enable()
kept = torch.empty(99)
print("ready"), input()
try:
    print(os.waitpid(-1, os.WNOHANG))
except ChildProcessError:
    print("no child, and", len(signals), "signals")
"""
ADOPT_ORPHANS = "import ctypes; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)"


@pytest.mark.parametrize("role", ["ordinary", "subreaper", "first process"])
def test_the_server_is_never_the_jobs_child_and_never_signals_it(python, port, role):
    command = [sys.executable, "-c", ADOPT_ORPHANS * (role == "subreaper") + WAITS_FOR_ITS_CHILDREN]
    if role == "first process":
        container = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child"]
        needs_command([*container, "true"])
        command = container + command
    job = python.start(*command[1:], executable=command[0], PORT=port, RANK=0)
    assert job.stdout.readline() == "ready\n"
    replace_the_server(python, port)
    tell(job)
    done = python.finish(job)
    assert (done.stdout, done.stderr) == ("no child, and 0 signals\n", "")
    if role != "first process":
        eventually(lambda: states(port) == {"0": 0} and servers(python) == list(python.strays()))


def test_a_server_that_a_job_has_adopted_makes_way_for_one_that_it_has_not(python, port):
    code = f"""
        {ADOPT_ORPHANS}
        import contextlib, os, signal, subprocess, sys
        subprocess.run([sys.executable, "-c", "import torch"])
        import torch
        kept = torch.empty(99)
        signal.alarm(60)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        print("ready"), input()
    """
    job = python.start_code(code, MEMWATCH_LISTEN=port, RANK=0)
    assert job.stdout.readline() == "ready\n"
    eventually(lambda: states(port))
