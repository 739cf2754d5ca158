#!/bin/sh
# The main job, end to end. It needs optrace on PATH, and leaves its cases in ./gen_case.
set -eu
here=$(dirname "$0")
step() { printf '\n$ %s\n' "$*"; "$@"; }

step env GEN_CASE=2 python "$here/model.py"
step optrace ls

status=0
step optrace replay --impl "$here/fast.py" --ops softmax || status=$?
[ "$status" = 1 ] || { echo "The planted bug was not caught." >&2; exit 1; }

step optrace replay --impl "$here/fixed.py" --ops softmax
printf '\nThe tail bug in fast.py was caught, and fixed.py passes.\n'
