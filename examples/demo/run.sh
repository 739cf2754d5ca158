#!/bin/sh
# The main job, end to end. It needs optrace on PATH, and leaves its cases in ./gen_case and ./stress_cases.
set -eu
here=$(dirname "$0")
step() { printf '\n$ %s\n' "$*"; "$@"; }

step env GEN_CASE=2 python "$here/model.py"
step optrace ls

status=0
step optrace replay --impl "$here/fast.py" --ops softmax || status=$?
[ "$status" = 1 ] || { echo "The planted bug was not caught." >&2; exit 1; }

step optrace replay --impl "$here/fixed.py" --ops softmax
step optrace replay --impl "$here/faster.py" --ops softmax

status=0
step optrace stress --impl "$here/faster.py" --ref "$here/model.py" --ops softmax --budget 10 || status=$?
[ "$status" = 1 ] || { echo "The bug that replay passed was not found." >&2; exit 1; }
printf '\nReplay caught the tail bug in fast.py. It passed faster.py, in which stress found an overflow.\n'
