#!/usr/bin/env bash
# Runs an nvcc command, and fails on what ptxas reports as mere information: serialised wgmma and ignored setmaxnreg.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
if grep -q 'Potential Performance Loss' <<<"$output"; then exit 1; fi
exit "$status"
