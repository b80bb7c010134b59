"""A real scheduler and real workers, each a process, all on 127.0.0.1."""

import http.client
import importlib
import json
import socket
import ssl
import subprocess
import sys
from collections import Counter
from contextlib import closing
from importlib.util import find_spec

import psutil
import pytest

import autotune
from autotune import Error, ops, read_log
from tests.kernels import unruly
from tests.logs import write_log
from tests.support import ROOT, require, wait_until


class Cluster:
    """Ours, or with any flags Dask's own, which keeps no key."""

    def __init__(self, folder, *dask_flags):
        self.processes, file = [], folder / "scheduler.json"
        if not dask_flags:
            self.scheduler = self.start(
                "autotune", "scheduler", "--port", 0, stderr=subprocess.PIPE
            )
            said = next(line for line in self.scheduler.stderr if line.startswith("Listening"))
            self.address = said.split()[-1]
            return
        where = ["--host", "127.0.0.1", "--port", "0", "--dashboard-address", "127.0.0.1:0"]
        flags = [*where, "--no-dashboard", "--scheduler-file", file, *dask_flags]
        self.scheduler = self.start("distributed.cli.dask_scheduler", *flags)
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def start(self, module, *arguments, stderr=subprocess.DEVNULL):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        self.processes.append(subprocess.Popen(command, cwd=ROOT, stderr=stderr, text=True))
        return self.processes[-1]

    def add_worker(self, device="opencl", *flags):
        worker = self.start(
            "autotune", "worker", self.address, "--device", device, *flags, stderr=subprocess.PIPE
        )
        assert any(line.startswith("Offering") for line in worker.stderr)
        return worker

    def stop(self):
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture
def start_cluster(tmp_path):
    require(find_spec("distributed"), "Dask")
    clusters = []
    yield lambda *flags: clusters.append(Cluster(tmp_path, *flags)) or clusters[-1]
    for cluster in clusters:
        cluster.stop()


def listening(process):
    sockets = psutil.Process(process.pid).net_connections()
    return [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]


def is_measuring(worker):
    return bool(psutil.Process(worker.pid).children())


@pytest.mark.slow
def test_a_run_outlives_a_worker_and_resumes_after_its_scheduler(start_cluster, tmp_path, cli):
    cluster, log = start_cluster(), tmp_path / "my.log"
    first = cluster.add_worker()
    write_log(
        tmp_path / "mine.py", "from tests.kernels import unruly", "k = unruly(4, *range(7, 99))"
    )
    flags = ["--custom", f"{tmp_path}/mine.py:k", "--log", log, "--tuner", "grid"]
    tuner = cluster.start(
        "autotune", "tune", *flags, "--scheduler", cluster.address, stderr=subprocess.PIPE
    )

    def trials():
        return log.read_text().count("\n") if log.exists() else 0

    wait_until(lambda: trials() >= 4)
    assert first.poll() is None, "a kernel's crash took the Dask worker down"
    second = cluster.add_worker()
    wait_until(lambda: is_measuring(second))
    for process in cluster.scheduler, first, second:
        assert listening(process) == ["127.0.0.1"] * 2
    assert listening(tuner) == []
    assert (
        len(json.loads(cli("devices", "--scheduler", cluster.address, "--json")[1])["devices"]) == 2
    )

    first.kill()
    at_death = trials()
    wait_until(lambda: trials() >= at_death + 12)
    cluster.scheduler.kill()
    said = tuner.communicate(timeout=90)[1]
    assert tuner.returncode == 1 and "has gone" in said.splitlines()[-1] and "Traceback" not in said
    second.wait(60)

    records = read_log(log)
    assert [record.config["MODE"] for record in records if record.error] == [4]
    modes = sorted(record.config["MODE"] for record in records)
    assert modes[1:] == list(range(7, 6 + len(modes))), "a batch was lost or measured twice"
    result = autotune.tune(unruly(4, *range(7, 99)), "opencl", log=log, trials=len(modes) + 1)
    assert Counter(record.is_retiming for record in result.records)[False] == len(modes) + 1


@pytest.mark.slow
def test_with_dasks_own_tls_only_the_model_asked_for_is_used_and_a_case_is_sent_once(
    start_cluster, tmp_path, monkeypatch
):
    import dask

    from autotune.measure import cluster as pool

    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run(["openssl", *request, "-keyout", key, "-out", certificate], check=True)
    roles = {
        role: {"cert": str(certificate), "key": str(key)}
        for role in ("scheduler", "worker", "client")
    }
    comm = {"require-encryption": True, "tls": {"ca-file": str(certificate), **roles}}
    settings = write_log(tmp_path / "dask.yaml", json.dumps({"distributed": {"comm": comm}}))
    monkeypatch.setenv("DASK_CONFIG", str(settings))
    cluster = start_cluster("--protocol", "tls")
    cluster.add_worker()
    assert cluster.address.startswith("tls://127.0.0.1:")
    with pytest.raises(Error, match="cannot reach a Dask scheduler"):
        pool.worker_devices(cluster.address)

    sent, send = [], pool._Connection.send
    monkeypatch.setattr(pool._Connection, "send", lambda *a: sent.append(a) or send(*a))
    monkeypatch.setattr(pool, "PATIENCE_SECONDS", 1)
    monkeypatch.setattr("autotune.devices.discover", lambda _: pytest.fail("it needs no device"))
    with dask.config.set(dask.config.merge(dask.config.config, {"distributed": {"comm": comm}})):
        with pytest.raises(Error, match=r"no worker of .* offers a device for .*-model=other"):
            autotune.tune(unruly(0), "opencl -model=other", scheduler=cluster.address)
        result = autotune.tune(unruly(0, *range(7, 12)), "opencl", scheduler=cluster.address)
    assert result.best.is_retiming and len(sent) == 1


@pytest.mark.slow
def test_an_insecure_worker_offers_the_processor_as_llvm_over_plain_tcp(start_cluster):
    cluster = start_cluster("--protocol", "tcp")
    cluster.add_worker("llvm", "--insecure")
    best = autotune.tune(ops.softmax((8, 64)), "llvm", trials=2, scheduler=cluster.address).best
    assert best.target == autotune.build(best.workload, "llvm").target and not best.error


@pytest.mark.slow
def test_a_worker_that_the_scheduler_cannot_reach_ends_the_run(start_cluster, monkeypatch):
    from autotune.measure import cluster as pool

    def refuse(*arguments):
        raise TimeoutError

    cluster = start_cluster()
    worker = cluster.add_worker()
    monkeypatch.setattr(pool._Connection, "send", refuse)
    monkeypatch.setattr(pool, "PATIENCE_SECONDS", 1)
    with pytest.raises(Error, match="the scheduler cannot reach it; check its --host"):
        autotune.tune(unruly(0), "opencl", scheduler=cluster.address)
    worker.terminate()
    assert worker.wait(30) == 0


@pytest.mark.parametrize("address", ["", "tcp://", "127.0.0.1", ":8786", "tcp://127.0.0.1:port"])
def test_an_incomplete_address_is_refused_before_dask_can_guess(address, cli, monkeypatch):
    require(find_spec("distributed"), "Dask")
    for name in "Client", "Worker":
        monkeypatch.setattr(f"distributed.{name}", lambda *a, **k: pytest.fail("it connected"))
    for command in ["worker", address], ["tune", "dense", "--scheduler", address]:
        status, _, said = cli(*command)
        assert status == 1 and "address is like tls://127.0.0.1:8786" in said


@pytest.mark.parametrize("host", ["", "tcp://127.0.0.1"])
def test_a_host_means_neither_every_interface_nor_another_protocol(host, cli, monkeypatch):
    require(find_spec("distributed"), "Dask")
    for name in "Scheduler", "Worker":
        monkeypatch.setattr(f"distributed.{name}", lambda *a, **k: pytest.fail("it listened"))
    for command in ["worker", "tls://127.0.0.1:8786"], ["scheduler"]:
        status, _, said = cli(*command, "--host", host)
        assert status == 1 and "--host takes the address" in said


@pytest.mark.parametrize("protocol", ["tcp", "ws"])
def test_a_worker_takes_no_plain_connection_unasked(protocol, cli, monkeypatch):
    require(find_spec("distributed"), "Dask")
    monkeypatch.setattr("distributed.Worker", lambda *a, **k: pytest.fail("it listened"))
    status, _, said = cli("worker", f"{protocol}://127.0.0.1:8786")
    assert status == 1 and "--insecure" in said


def test_the_key_is_made_once_and_must_stay_private_and_whole(home):
    require(find_spec("distributed"), "Dask")
    from autotune.measure import cluster_keys

    cluster_keys.security()
    [key] = home.iterdir()
    made = key.read_bytes()
    cluster_keys.security()
    assert key.read_bytes() == made and key.stat().st_mode & 0o777 == 0o600
    key.write_bytes(made[:100])
    with pytest.raises(Error, match="is not a cluster's key"):
        cluster_keys.security()
    key.chmod(0o644)
    with pytest.raises(Error, match="chmod 600"):
        cluster_keys.security()


def test_a_key_that_cannot_be_made_is_named(cli, tmp_path, monkeypatch):
    require(find_spec("distributed"), "Dask")
    monkeypatch.setenv("AUTOTUNE_HOME", str(write_log(tmp_path / "file", "")))
    status, _, said = cli("scheduler", "--port", 0)
    assert status == 1 and "cannot make the cluster's key" in said


def answers(address, context):
    """Whether a server greets this end as Dask does. TLS 1.3 refuses only after the handshake."""
    host, port = address.removeprefix("tls://").split(":")
    with socket.create_connection((host, int(port)), timeout=30) as plain:
        try:
            if context:
                with context.wrap_socket(plain) as secured:
                    return bool(secured.recv(1))
            plain.sendall(b"no handshake" * 10)
            return len(plain.recv(4096)) > 7  # which is the length of TLS's alert
        except (ssl.SSLError, ConnectionError):
            return False


@pytest.mark.slow
def test_only_the_users_key_opens_the_scheduler_and_its_worker(
    start_cluster, home, tmp_path, monkeypatch
):
    from autotune.measure import cluster as pool

    def showing(key):
        context = ssl.create_default_context(cafile=home / "cluster.pem")
        context.check_hostname = False
        if key:
            context.load_cert_chain(key)
        return context

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    cluster = start_cluster()
    worker = cluster.add_worker("llvm")
    [address] = pool.worker_devices(cluster.address.removeprefix("tls://"))
    with closing(pool._Connection(cluster.address)) as connection:
        servers = connection.client.scheduler_info()
    for server in servers, servers["workers"][address]:
        web = http.client.HTTPConnection("127.0.0.1", server["services"]["dashboard"])
        web.request("GET", "/health")
        assert web.getresponse().status == 404
    assert not (tmp_path / "dask-scratch-space").exists()
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "another user"))
    with pytest.raises(Error, match=r"copy its key to .*another user"):
        pool.worker_devices(cluster.address)
    strangers = None, showing(None), showing(tmp_path / "another user/cluster.pem")
    for server in cluster.address, address:
        assert not any(answers(server, context) for context in strangers)
        assert answers(server, showing(home / "cluster.pem"))
    cluster.scheduler.terminate()
    assert cluster.scheduler.wait(30) == worker.wait(60) == 0


@pytest.mark.slow
def test_a_function_is_tuned_on_a_worker_that_lacks_its_file(start_cluster, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text(
        "import autotune\n"
        "def cost(call, config): return 1 / config['k']\n"
        "@autotune.tunable(knobs={'k': [1, 2]}, timer=cost)\n"
        "def f(n, k): return n\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    f, cluster = importlib.import_module("only_here").f, start_cluster()
    cluster.add_worker()
    autotune.tune(f.workload(5), scheduler=cluster.address, tuner="grid")
    assert (f.config(5), f.config(5).origin) == ({"k": 2}, "tuned")
