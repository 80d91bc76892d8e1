# shellcheck shell=sh
# Clones $URL into $TARGET, and prints its commit and where it is.
case $TARGET/ in \~/*) TARGET=$HOME${TARGET#\~} ;; esac
if [ -n "$(ls -A -- "$TARGET" 2>/dev/null)" ]; then
  echo "$TARGET is not empty. Choose another path, or remove it." >&2
  exit 1
fi
git clone --quiet ${BRANCH:+"--branch=$BRANCH"} -- "$URL" "$TARGET" >&2 || exit
cd -- "$TARGET" || exit
# Later jobs may lack the settings with which this one got the Git LFS files, and would take those for changed.
[ ! -d .git/lfs ] || git lfs install --local >&2
echo "$(git rev-parse --quiet --verify HEAD) $PWD"
