#!/usr/bin/env bash
# deploy/local.sh [MODEL] [flags]
#
# Makes .venv in the checkout, installs Strata there and runs `strata serve` with these arguments.
# PYTHON names the interpreter that makes the environment.
set -euo pipefail

default_model=HuggingFaceTB/SmolLM2-360M-Instruct
cpu_torch='torch==2.16.0+cpu'
rocm=rocm7.14
rocm_torch=torch==2.14.0+$rocm
amd_nodes=/sys/class/kfd/kfd/topology/nodes
root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
venv=$root/.venv
stamp=$venv/strata-installed
release=$(tr -d '[:space:]' <"$root/.python-version")

fail() {
  echo "error: $*" >&2
  exit 1
}

is_right_python() {
  [[ $("$1" --version 2>/dev/null) == "Python $release."* ]]
}

make_environment() {
  local candidates=("python$release" python3) python
  [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
  for python in "${candidates[@]}"; do
    if is_right_python "$python"; then
      echo "Making $venv with Python $release" >&2
      "$python" -m venv --clear "$venv" ||
        fail "$python cannot make $venv. On Debian and Ubuntu it needs the package python3-venv."
      return
    fi
  done
  fail "Strata needs Python $release, the newest that Ray is built for, and found it under none" \
    "of: ${candidates[*]}. Install it (\`uv python install $release\`), or name it in PYTHON."
}

pip_install() {
  "$venv/bin/python" -m pip install --disable-pip-version-check "$@" >&2
}

# On Linux the default PyTorch brings several GB of CUDA libraries. A mirror may have the CPU build.
install_cpu_torch() {
  echo "No GPU: looking for PyTorch's CPU build" >&2
  pip_install --quiet "$cpu_torch" 2>/dev/null ||
    pip_install --retries 1 --extra-index-url https://download.pytorch.org/whl/cpu "$cpu_torch" ||
    echo "It cannot be had, so the default build is installed instead" >&2
}

install_rocm_torch() {
  echo "AMD GPU: installing PyTorch's ROCm build. Strata is untried on it" >&2
  pip_install --extra-index-url "https://download.pytorch.org/whl/$rocm" "$rocm_torch" ||
    fail "pip could not install $rocm_torch. Install a ROCm build of PyTorch in $venv, and run again."
}

# Graphics inside a processor have at most 32 SIMD units, bar a few, and are better left alone.
has_amd_gpu() {
  cat "$amd_nodes"/*/properties 2>/dev/null |
    awk '$1 == "simd_count" && $2 > 32 { found = 1 } END { exit !found }'
}

install() {
  if ! is_right_python "$venv/bin/python" || ! "$venv/bin/python" -m pip --version &>/dev/null; then
    make_environment
  fi
  local torch extras=
  torch=$("$venv/bin/python" -m pip list --format=freeze 2>/dev/null | grep '^torch==' || true)
  if [[ $gpu == nvidia ]]; then
    extras='[cuda]'
    if [[ $torch == *+cpu || $torch == *+rocm* ]]; then # the GPU came after the last install
      "$venv/bin/python" -m pip uninstall --yes torch >&2
    fi
  elif [[ $gpu == amd ]]; then
    [[ $torch == *+rocm* ]] || install_rocm_torch
  elif [[ -z $torch && $(uname) == Linux ]]; then
    install_cpu_torch
  fi
  pip_install --editable "$root$extras" || fail "pip could not install Strata; its reason is above."
}

# Whether the arguments, a config file or the environment name a model. Whatever is wrong with them
# is left for `strata serve` to report.
names_model() {
  "$venv/bin/python" -P - "$@" 2>/dev/null <<'PYTHON'
import os, sys
from strata.settings import SettingsError, resolve
try:
    settings = resolve(sys.argv[1:], os.environ).settings
except SettingsError:
    sys.exit(0)
sys.exit(not (settings.model or settings.pack))
PYTHON
}

case $(uname) in
MINGW* | MSYS* | CYGWIN*) fail "Strata needs Linux. On Windows, run this script inside WSL2." ;;
esac

gpu=none
if [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then
  gpu=nvidia
elif has_amd_gpu; then
  gpu=amd
fi

wanted="$root $gpu $release $(cksum <"$root/pyproject.toml")"
if [[ ! -x $venv/bin/python || ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
  install
  echo "$wanted" >"$stamp"
fi

names_model "$@" || set -- "$default_model" "$@"
exec "$venv/bin/strata" serve "$@"
