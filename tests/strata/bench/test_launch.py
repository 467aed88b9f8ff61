import subprocess
import sys
from io import StringIO

import psutil
import pytest
from rich.console import Console

from strata.bench import launch
from strata.bench.client import BenchError
from strata.settings import SettingsError
from tests.support.engine import is_running, wait_until

# It gives its process id for a port, which nothing connects to.
SERVER = (
    "import os, time; print(f'Ready: http://127.0.0.1:{os.getpid()}', flush=True); time.sleep(60)"
)
DEAF = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); "


def process_of(url):
    return psutil.Process(int(url.rpartition(":")[2]))


@pytest.fixture
def console(monkeypatch):
    monkeypatch.setattr(launch, "SERVE", (sys.executable, "-c"))
    monkeypatch.setattr(launch, "STOP_SECONDS", 0.2)
    return Console(file=StringIO())


@pytest.mark.parametrize("server", [SERVER, DEAF + SERVER], ids=["polite", "deaf"])
def test_the_server_ends_however_the_benchmark_does(console, server):
    with pytest.raises(KeyboardInterrupt), launch.launched([[server]] * 2, console) as urls:
        processes = set(map(process_of, urls))
        raise KeyboardInterrupt
    assert [process.is_running() for process in processes] == [False, False]


@pytest.mark.parametrize(("code", "error"), [(1, BenchError), (2, SettingsError)])
def test_a_server_that_fails_has_its_say(console, code, error):
    failing = launch.launched([[SERVER], [f"print('[/the cause]'); exit({code})"]], console)
    children = set(psutil.Process().children())
    with pytest.raises(error, match=f"ended with code {code}"):
        failing.__enter__()
    assert "[/the cause]" in console.file.getvalue()
    assert set(psutil.Process().children()) <= children


@pytest.mark.skipif(sys.platform != "linux", reason="needs the parent-death signal")
def test_a_killed_benchmark_leaves_no_server():
    script = (
        "import sys; from rich.console import Console; from strata.bench import launch\n"
        "launch.SERVE = (sys.executable, '-c')\n"
        "with launch.launched([sys.argv[1:]], Console()): input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, SERVER], **pipes) as bench:
        server = process_of(bench.stdout.readline())
        bench.kill()
    assert wait_until(lambda: not is_running(server))
