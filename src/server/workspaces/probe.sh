# shellcheck shell=bash
# Prints what this shell could do to the files in $SECRET and $TRUSTED, which have one on each line.
IFS=$'\n'
set -f
for file in $SECRET; do
  if [[ -r $file ]]; then echo "read $file"; fi
done
for file in $TRUSTED; do
  # Whoever can write to a directory can swap what is in it.
  if [[ -w $file || (-e $file && -w ${file%/*} && ! -k ${file%/*}) ]]; then echo "change $file"; fi
done
if ((EUID == 0)); then echo "act as root"; fi
