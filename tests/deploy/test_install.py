"""A wheel and a git URL, each installed in an environment that has only the dependencies."""

import shutil
import subprocess
import sys
import sysconfig
import urllib.request
import venv

import psutil
import pytest

from tests.support.engine import ROOT, serve

OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "ignore_eos": True}


def run(*command, cwd=None):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


def wheel(checkout):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", checkout.parent, checkout)
    (file,) = checkout.parent.glob("strata-*.whl")
    return file


def git_url(checkout):
    author = ["-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0"]
    for words in (["init", "--quiet"], ["add", "."], [*author, "commit", "-qm", "All"]):
        run("git", *words, cwd=checkout)
    return f"git+{checkout.as_uri()}"


def install(source, folder):
    """Work on a copy of the checkout, which is gone by the time that anything is served."""
    checkout, environment = folder / "checkout", folder / "environment"
    skipped = shutil.ignore_patterns("__pycache__", "*.egg-info", ".*_cache", ".git", ".venv")
    shutil.copytree(ROOT, checkout, ignore=skipped)
    venv.create(environment, symlinks=True)
    # A plain path: the .pth files there, such as an editable Strata's, are not read.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [environment / "bin/python", "-m", "pip", "install", "--ignore-installed", *OFFLINE]
    run(*pip, "--no-compile", source(checkout), cwd=folder)
    shutil.rmtree(checkout)
    return environment, packages


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_serves_with_its_dashboard(source, tmp_path, random_checkpoint):
    environment, packages = install(source, tmp_path)
    for package in ("strata", "stages"):
        for file in (ROOT / package).rglob("*.*"):
            assert "__pycache__" in file.parts or (packages / file.relative_to(ROOT)).exists()
    elsewhere = {"program": [environment / "bin/strata"], "cwd": tmp_path}
    env = {"PYTHONPATH": ""}
    with serve(random_checkpoint("llama"), "--devices", "cpu", env=env, **elsewhere) as server:
        assert server.post("/v1/chat/completions", CHAT)["usage"]["completion_tokens"] == 3
        (stage,) = server.get("/v1/status")["stages"]
        assert psutil.Process(stage["pid"]).cwd() == str(tmp_path)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for file in (ROOT / "strata/dashboard/static").iterdir():
            path = "/" if file.name == "index.html" else f"/dashboard/{file.name}"
            with direct.open(server.url + path) as response:
                assert response.read() == (packages / file.relative_to(ROOT)).read_bytes()
