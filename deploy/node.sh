#!/usr/bin/env bash
# deploy/node.sh head ADDRESS [flags of ray start]
# deploy/node.sh worker ADDRESS HEAD[:PORT] [flags of ray start]
#
# Runs one node of a Ray cluster with token authentication, until Ctrl-C or SIGTERM. ADDRESS is this
# machine's IP address on the network that the nodes share. The head makes ~/.ray/auth_token if there
# is no token; copy it to the workers. RAY_AUTH_TOKEN_PATH or RAY_AUTH_TOKEN give another.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/python.sh"

usage="usage: node.sh head ADDRESS [flags], or node.sh worker ADDRESS HEAD[:PORT] [flags]"
role=${1:-} address=${2:-}
[[ $role == head || $role == worker && ${3:--} != -* ]] || fail "$usage"
"$python" -c 'import socket, sys
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
socket.create_server((sys.argv[1] or "-", 0), family=family)' "$address" 2>/dev/null ||
  fail "'$address' is not an address of this machine; $usage"

if [[ -z ${RAY_AUTH_TOKEN:-} ]]; then
  export RAY_AUTH_TOKEN_PATH=${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}
  if [[ ! -s $RAY_AUTH_TOKEN_PATH ]]; then
    [[ $role == head ]] || fail "there is no token in $RAY_AUTH_TOKEN_PATH. Copy the head's there."
    (umask 077 && mkdir -p "$(dirname "$RAY_AUTH_TOKEN_PATH")")
    rm -f "$RAY_AUTH_TOKEN_PATH"
    (umask 077 && "$python" -c 'import secrets; print(secrets.token_hex(32))' >"$RAY_AUTH_TOKEN_PATH")
    echo "Made a token in $RAY_AUTH_TOKEN_PATH. Copy it to the workers." >&2
  fi
fi

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 # or Ray looks for its address by a route to a public host
export RAY_memory_monitor_refresh_ms=0 # it would kill a stage that fills RAM as planned
# A job's `python` is then the one that runs Ray.
PATH=$("$python" -c 'import os, sys; print(os.path.dirname(sys.executable))'):$PATH

if [[ $role == head ]]; then
  # Where HOME lacks this file, the head asks the clouds' metadata addresses where it is running.
  # So it gets a HOME of its own, and the caches stay where they were.
  export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache} TRITON_HOME=${TRITON_HOME:-$HOME}
  export PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
  HOME=$XDG_CACHE_HOME/strata/head
  mkdir -p "$HOME"
  echo '{}' >"$HOME/ray_bootstrap_config.yaml"
  set -- --head --dashboard-host 127.0.0.1 "${@:3}"
else
  head=$3
  [[ $head =~ :[0-9]+$ ]] || head=$head:6379
  set -- --address "$head" "${@:4}"
fi

# `ray start` alone has several nodes enabled, and is told its address where it would look for it.
ray='import sys
from ray._private import ray_constants, services
from ray.scripts.scripts import main
address = sys.argv.pop(1)
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda _: address
main()'
# Nothing of Strata's goes through the object store, to which Ray would give 30% of the RAM.
exec "$python" -P -u -c "$ray" "$address" start --block --node-ip-address "$address" \
  --object-store-memory $((256 << 20)) "$@"
