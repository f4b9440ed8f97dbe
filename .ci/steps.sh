# shellcheck shell=bash
# .ci/run and .ci/long source this file, and run their checks from the top of the checkout.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

passed=0
failed=0
logs=$(mktemp --directory)
trap 'rm -rf "$logs"' EXIT
touch "$logs/failures"

step() {
  echo "== $*"
  local start=$SECONDS
  if "$@" 2>&1 | tee "$logs/step"; then
    passed=$((passed + 1))
  else
    failed=$((failed + 1))
    { echo "== FAILED: $*" && tail --lines=120 "$logs/step"; } >>"$logs/failures"
  fi
  echo "== $((SECONDS - start)) s"
}

# The end of each failed step's output is repeated last, where a log that is cut short still has it.
finish() {
  cat "$logs/failures"
  echo "$passed passed, $failed failed"
  ((failed == 0))
}

# Runs the conformance cases once for each argument, if they are beside the checkout.
conformance() {
  local checker=../shared/conformance/check.py
  [[ -e $checker ]] || { echo "There is no $checker, so this step is skipped." && return; }
  printf '%s\0' "$@" | xargs --null --verbose --max-procs=2 --replace tools/dev exec sh -c "python $checker {}"
}

# These two print arguments for `conformance`.
on_emulated_gpus() { echo "--no-plan --args='$*' -- build/plait-emulated"; }
in_processes() {
  local mpirun="mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl sm,self"
  echo "--no-plan --only '*[24]' -- $mpirun -n $1 build/plait --mpi"
}
