"""Runs `strata serve` as a user would, and checks that it leaves nothing behind."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from strata.cluster.sweeper import is_running

ROOT = Path(__file__).parents[2]


def wait_until(condition, seconds=30):
    """Return the condition's first true value, or its last one when the time is up."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value


class Launcher:
    """A `strata` command. `log` holds both of its output streams, also after it has ended."""

    def __init__(self, command, folder, env, cwd):
        self.url = None
        self.temp = folder / "t"  # its TMPDIR
        self.temp.mkdir()
        self._log_file, self._log = folder / "log", ""
        self._descendants = set()
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=cwd,
                env=os.environ | {"TMPDIR": str(self.temp), **env},
                # A shell starts background jobs, as this test run may be, with Ctrl-C ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.pid = self.process.pid

    @property
    def log(self):
        with suppress(FileNotFoundError):
            self._log = self._log_file.read_text(errors="replace")
        return self._log

    def descendants(self):
        """Return every process that was ever seen under the launcher and still runs."""
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self._descendants.update(psutil.Process(self.pid).children(recursive=True))
        return [process for process in self._descendants if is_running(process)]

    def wait_for_log(self, pattern, seconds=300):
        def found_or_ended():
            self.descendants()
            return self.process.poll() is not None or re.search(pattern, self.log)

        wait_until(found_or_ended, seconds)
        match = re.search(pattern, self.log)
        assert match, f"no {pattern!r} in the log:\n{self.log}"
        return match

    def wait_for_exit(self, seconds=120):
        def ended():
            self.descendants()
            return self.process.poll() is not None

        assert wait_until(ended, seconds), f"the launcher did not end:\n{self.log}"
        return self.process.returncode

    def get(self, path):
        return self._fetch(path, None)

    def post(self, path, body):
        return self._fetch(path, json.dumps(body).encode())

    def _fetch(self, path, data):
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=300) as response:
            return json.load(response)


@contextmanager
def launch(*arguments, env=None, program=(sys.executable, "-m", "strata"), cwd=ROOT):
    """Run any `strata` command. On the way out it gets SIGTERM, unless it has ended."""
    with tempfile.TemporaryDirectory(prefix="s", dir="/tmp") as folder:  # short, for its sockets
        launcher = Launcher([*program, *arguments], Path(folder), env or {}, cwd)
        try:
            yield launcher
        finally:
            try:
                launcher.descendants()
                launcher.process.terminate()
                if (
                    launcher.wait_for_exit() < 0
                ):  # it was killed, and its children have yet to notice
                    wait_until(lambda: not launcher.descendants())
            finally:
                launcher.process.kill()
                left = launcher.descendants()
                for process in left:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                log = launcher.log
        assert not left, f"processes were left: {left}\n{log}"
        assert not list(launcher.temp.glob("strata-*")), "a folder was left"


@contextmanager
def serve(model, *flags, **options):
    """Give a `Launcher` whose `url` answers."""
    with launch("serve", model, *flags, "--port", "0", **options) as launcher:
        launcher.url = launcher.wait_for_log(r"http://127\.0\.0\.1:[1-9]\d*(?=\D)")[0]
        yield launcher
