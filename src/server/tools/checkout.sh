# shellcheck shell=bash
# Unpacks $ARCHIVE, which holds $COMMIT, into $TARGET, and prints where that is.
trap 'rm -f "$ARCHIVE"' EXIT
[[ $TARGET/ == \~/* ]] && TARGET=$HOME${TARGET#\~}
if [[ -n $(ls -A -- "$TARGET" 2>/dev/null) ]]; then
  echo "$TARGET is not empty. Choose another path, or remove it." >&2
  exit 1
fi
mkdir -p -- "$TARGET" || exit
tar -xzf "$ARCHIVE" --strip-components=1 --no-same-owner -C "$TARGET" || exit
cd -- "$TARGET" || exit
pwd
# The local repository has no remote. It is there so that `git status` shows what has changed.
{
  git init -q && git add -Af && git -c user.name=checkout -c user.email=checkout@localhost commit -qm "$COMMIT"
} >/dev/null 2>&1 || true
