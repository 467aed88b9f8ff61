"""deploy/local.sh, with a stand-in for Python that installs nothing and records its calls."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.engine import ROOT

DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"
PYTHON = f"""#!/bin/sh
case "$1 $2" in
"-m venv") mkdir -p "$4/bin" && cp "$0" "$4/bin/python" && cp "${{0%/*}}"/[sv]* "$4/bin" ;;
"--version ") cat "${{0%/*}}/version" ;;
"-m pip") echo "$@" >>"$PIP_CALLS"; test "$3" != install || exit "${{PIP_STATUS:-0}}" ;;
*) PYTHONPATH="{ROOT}:$PYTHONPATH" exec "{sys.executable}" "$@" ;;
esac
"""


class Machine:
    def __init__(self, folder):
        self.folder, self.checkout = folder, folder / "a checkout"
        shutil.copytree(ROOT / "deploy", self.checkout / "deploy")
        script = self.checkout / "deploy/local.sh"
        script.write_text(script.read_text().replace("/sys/class/kfd/kfd/topology", str(folder)))
        (self.checkout / "pyproject.toml").write_text("one")
        self.require("3.14")
        self.program("python3", PYTHON)
        self.program("strata", '#!/bin/sh\nprintf "%s\\n" "$@"')
        self.program("nvidia-smi", "#!/bin/sh\nexit 9")

    def require(self, release):
        """Have the checkout ask for this Python, and the machine have it."""
        (self.checkout / ".python-version").write_text(f"{release}\n")
        (self.folder / "version").write_text(f"Python {release}.2\n")

    def program(self, name, text):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)

    def run(self, *arguments, **variables):
        """Return the result, and the calls of `pip install`."""
        calls = self.folder / "calls"
        calls.write_text("")
        env = os.environ | {"PATH": f"{self.folder}:{os.environ['PATH']}", "PIP_CALLS": str(calls)}
        result = subprocess.run(
            [self.checkout / "deploy/local.sh", *arguments],
            cwd=self.folder,
            env=env | {"PYTHON": "python3", **variables},
            capture_output=True,
            text=True,
        )
        return result, [line for line in calls.read_text().splitlines() if "pip install" in line]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_it_installs_only_when_something_has_changed(machine):
    result, installs = machine.run("my model")
    assert result.stdout.splitlines() == ["serve", "my model"]
    assert installs[-1].endswith(f"--editable {machine.checkout}")
    assert installs[0].endswith("+cpu") == (sys.platform == "linux")
    assert machine.run("my model")[1] == []
    (machine.checkout / "pyproject.toml").write_text("two")
    assert machine.run("my model")[1] == installs
    machine.program("nvidia-smi", "#!/bin/sh\necho GPU 0: NVIDIA GeForce RTX 3090")
    assert machine.run("my model")[1] == [f"{installs[-1]}[cuda]"]


def test_an_amd_card_gets_the_rocm_build_and_a_processor_s_graphics_do_not(machine):
    for node, (simds, build) in enumerate([(4, "+cpu"), (192, "+rocm")]):
        (machine.folder / f"nodes/{node}").mkdir(parents=True)
        (machine.folder / f"nodes/{node}/properties").write_text(f"a 99\nsimd_count {simds}\n")
        torch, strata = machine.run("--bad")[1]
        assert build in torch and strata.endswith(f"--editable {machine.checkout}")


def test_windows_is_pointed_to_wsl2(machine):
    machine.program("uname", "#!/bin/sh\necho MINGW64_NT-10.0")
    result, installs = machine.run()
    assert result.returncode == 1 and "WSL2" in result.stderr and not installs


def test_a_failed_install_is_tried_again(machine):
    result, _ = machine.run(PIP_STATUS="1")
    assert result.returncode == 1 and "pip could not install" in result.stderr
    assert machine.run()[1]


def test_the_default_model_is_added_only_where_none_is_named(machine):
    def served(*arguments, **variables):
        return machine.run(*arguments, **variables)[0].stdout.split()[1:]

    (machine.folder / "named.toml").write_text('model = "a/b"')
    assert served() == [DEFAULT]
    assert served("--port", "9") == [DEFAULT, "--port", "9"]
    assert served("--port", "9", "a/b") == ["--port", "9", "a/b"]
    assert served("--config", "named.toml") == ["--config", "named.toml"]
    assert served(STRATA_MODEL="a/b") == []
    assert served("--no-such-flag") == ["--no-such-flag"]


@pytest.mark.parametrize("version", ["3.11.7", "3.15.1"])
def test_another_python_is_refused(machine, version):
    (machine.folder / "version").write_text(f"Python {version}\n")
    result, _ = machine.run()
    assert result.returncode == 1 and "needs Python 3.14" in result.stderr


def test_an_environment_of_an_earlier_python_is_made_anew(machine):
    machine.require("3.11")
    machine.run("a/b")
    machine.require("3.14")
    result, installs = machine.run("a/b")
    assert "with Python 3.14" in result.stderr and installs and result.returncode == 0
