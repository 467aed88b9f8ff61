# Sourced by the cluster's scripts. Sets `root` to the checkout, and `python` to an interpreter
# that has Ray: PYTHON, or else that of the checkout's .venv, or else python3.

fail() {
  echo "error: $*" >&2
  exit 1
}

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
python=$root/.venv/bin/python
[[ -x $python ]] || python=python3
python=${PYTHON:-$python}
"$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("ray"))' ||
  fail "$python has no Ray. Install Strata with: python3.14 -m venv $root/.venv &&" \
    "$root/.venv/bin/pip install -e '$root[cuda]'; or name its interpreter in PYTHON."
