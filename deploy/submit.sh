#!/usr/bin/env bash
# deploy/submit.sh MODEL [flags]
#
# Serves MODEL on a running Ray cluster through `ray job submit`, with this checkout's code, and
# follows the job's log. Ctrl-C leaves the job running; `ray job stop ID` ends it.
# PYTHON names an interpreter here that has Strata's dependencies. Default: .venv's, else python3.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/python.sh"

PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" -P -m strata submit "$@"
