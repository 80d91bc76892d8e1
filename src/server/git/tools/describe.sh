# shellcheck shell=sh
# Describes the checkout in the working directory, and the files that standard input names, one on each line.
top=$(git rev-parse --show-toplevel) || exit 0
echo "top $top"
git rev-list --max-count=300 HEAD | sed 's/^/commit /'
# A checkout without history has one commit, whose subject is the commit that it was made from.
git log --max-parents=0 --max-count=1 --format='commit %s' HEAD | cut -c -60

index=0
while IFS= read -r path; do
  # Attributes can make what git stores differ from the file, as with line endings.
  attributes=$(git check-attr --all -- "$path")
  if [ ! -f "$path" ]; then
    :
  elif [ "${attributes#*: filter: lfs}" != "$attributes" ]; then
    echo "lfs $index"
  elif [ -n "$attributes" ] && stored=$(git hash-object -w -- "$path") &&
    [ "$stored" != "$(git hash-object --no-filters -- "$path")" ]; then
    mkdir -p "$CONVERTED" && git cat-file blob "$stored" >"$CONVERTED/$index" || exit
    echo "converted $index"
  fi
  index=$((index + 1))
done
