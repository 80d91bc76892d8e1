# shellcheck shell=bash
# Runs the code on standard input with $INTERPRETER, node or python3. $ID names this run.
if ! command -v "$INTERPRETER" >/dev/null; then
  echo "$INTERPRETER is not installed on this host. The owner can add it." >&2
  exit 127
fi
# File times are coarser than the clock, so the mark for made.sh is set a tick before the code starts.
touch -d '-0.011 seconds' "/tmp/.run-$ID"
# From a file in the workspace, relative imports work.
file=/workspace/.run-$ID.py
[[ $INTERPRETER == node ]] && file=${file%py}mjs
cat >"$file" || exit
trap 'rm -f "$file"' EXIT
if [[ $INTERPRETER == node ]]; then
  # With `require` as a global, one file can have both it and `import`.
  globals='{require:createRequire("/workspace/"),__dirname:"/workspace"}'
  node --import "data:text/javascript,import{createRequire}from'node:module';Object.assign(globalThis,$globals)" "$file"
else
  MPLBACKEND=Agg python3 "$file"
fi
