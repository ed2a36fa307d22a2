#!/bin/sh
# merge_archives.sh AR OUTPUT ARCHIVE...: writes one archive with the members of all.
# ar's scripts cannot quote a path, so the files are named by links in a folder of their own.
set -eu
ar=$1 output=$2
shift 2
mkdir -p "$output.parts"
cd "$output.parts"
count=0
{
  echo "CREATE merged.a"
  for part in "$@"; do
    count=$((count + 1))
    ln -sf "$part" "$count.a"
    echo "ADDLIB $count.a"
  done
  printf 'SAVE\nEND\n'
} | "$ar" -M
mv merged.a "$output"
rm -r "$output.parts"
