# shellcheck shell=bash
# Prints the size and path of the first files that have changed since run.sh set the mark for $ID.
find . \( -name node_modules -o -name __pycache__ -o -name '.?*' \) -prune -o \
  -type f -cnewer "/tmp/.run-$ID" -printf '%s %P\n' | sort -k 2 | head -n 21
rm -f "/tmp/.run-$ID"
