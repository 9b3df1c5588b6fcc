#!/usr/bin/env bash
# Start a scheduler and workers over SSH, run a script with the scheduler's address, and stop them.
# Each host needs this folder and this Python environment, at the same paths as here.
set -euo pipefail

if (($# < 3)); then
    echo "usage: $0 SCRIPT SCHEDULER_HOST WORKER_HOST..." >&2
    exit 2
fi
script=$1 scheduler=$2
address=tls://$scheduler:8786
dask=$(command -v dask)
export DASK_CONFIG=dask.yaml

start() {
    local command
    command=$(printf '%q ' "$dask" "${@:2}")
    # With a terminal (-tt), the program stops when the connection does.
    ${SSH:-ssh} -tt -o BatchMode=yes "$1" \
        "cd $(printf %q "$PWD") && DASK_CONFIG=$DASK_CONFIG exec $command" </dev/null >&2 &
}

# The first host of each kind compiles the kernels, and later ones find them cached.
for host in "${@:3}"; do
    ${SSH:-ssh} -o BatchMode=yes "$host" "$(printf %q "$(command -v python)") -m daskgmm.compile" \
        </dev/null >&2
done

trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
start "$scheduler" scheduler --host "$address" --dashboard-address 127.0.0.1:8787
for host in "${@:3}"; do
    start "$host" worker "$address" --dashboard-address 127.0.0.1:0 --death-timeout 60
done
python "$script" "$address"
