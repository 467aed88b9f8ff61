"""Machines of a test's own: network namespaces that reach each other and nothing else."""

import ctypes
import json
import os
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from strata.cluster.sweeper import is_running
from tests.support.engine import ROOT, wait_until

_CLONE_NEWNET = 0x40000000


class Host:
    """A thread that has a namespace of its own, which the processes that it starts inherit."""

    def __init__(self, address, folder):
        self.address, self.folder = address, folder
        folder.mkdir()
        self._thread = ThreadPoolExecutor(1)
        if self.call(ctypes.CDLL(None).unshare, _CLONE_NEWNET):
            pytest.skip("needs the right to make network namespaces")
        self.thread_id = self.call(threading.get_native_id)
        self._namespace = _namespace_of(self.thread_id)
        self._children = []
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHON": sys.executable}
        self.ip("link set lo up")

    def call(self, work, *arguments, **options):
        return self._thread.submit(work, *arguments, **options).result()

    def ip(self, words):
        self.call(subprocess.run, ["ip", *words.split()], check=True)

    def start(self, name, *command, cwd=ROOT):
        """Run a command aside. `log(name)` has its output."""
        with (self.folder / f"{name}.log").open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
            words = list(map(str, command))
            self._children.append(
                self.call(subprocess.Popen, words, cwd=cwd, env=self.env, **streams)
            )
        return self._children[-1]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def wait_for_log(self, name, process, text):
        wait_until(lambda: process.poll() is not None or text in self.log(name), 180)
        assert text in self.log(name), self.log(name)

    def open(self, url, body=None, headers=()):
        """Return the response, whatever its status. It can be read from any thread."""
        headers = {"Content-Type": "application/json", **dict(headers)}
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return self.call(direct.open, request, timeout=120)
        except urllib.error.HTTPError as response:
            return response

    def processes(self):
        inside = (p for p in psutil.process_iter() if _namespace_of(p.pid) == self._namespace)
        return list(filter(is_running, inside))

    def command_lines(self):
        lines = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                lines.append(" ".join(process.cmdline()))
        return lines

    def close(self):
        """Only this host can have started a process in its namespace."""
        while left := self.processes():
            for process in left:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        for child in self._children:
            child.wait()
        self._thread.shutdown()


def _namespace_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/ns/net").readlink()


def connect(first, second):
    first.ip(f"link add wire type veth peer name wire netns {second.thread_id}")
    for host in (first, second):
        host.ip(f"address add {host.address}/24 dev wire")
        host.ip("link set wire up")
