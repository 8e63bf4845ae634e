# What `installs` and `wheels` share: fresh environments, in a folder outside the checkout that goes at the end.

set -euo pipefail
SCRATCH=${SCRATCH:+$(realpath "$SCRATCH")}
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD

unset PYTHONPATH
export PIP_DISABLE_PIP_VERSION_CHECK=1
export PIP_COMPILE=0 # Compiling all of torch's modules would take a minute in each environment.

work=$(mktemp -d -p "${SCRATCH:-${TMPDIR:-/tmp}}")
trap 'rm -rf "$work"' EXIT

# Shows what a command prints only if it fails.
quietly() {
  "$@" >"$work/log" 2>&1 || { cat "$work/log"; return 1; }
}

# Runs a Python script in an environment, with no compiler on the path.
run_in() {
  (cd "$work" && PATH=$1/bin "$1/bin/python" -W ignore "${@:2}")
}

# setuptools would pack whatever an earlier build listed or left in these.
rm -rf stillrun.egg-info torch_ext/stillrun.egg-info build/lib.*
