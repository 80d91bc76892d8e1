# shellcheck shell=bash
# Runs in a sandbox: waits for the installer, and copies its set of packages. Install scripts run here.
adopt() {
  local set=/packages/sets/$KEY log=/packages/runs/$RUN from to entry
  for _ in {1..3000}; do if [[ -e $log.ok || -e $log.failed ]]; then break; else sleep 0.2; fi; done
  [[ -e $log.ok ]] || { echo "The packages could not be installed." && cat "$log.failed" "$log" 2>/dev/null; return 1; } >&2
  if [[ $KIND == npm ]]; then from=$set/node_modules to=/workspace/node_modules; else from=$set/python to=~/.packages; fi
  [[ $(cat "$to/.set" 2>/dev/null) != "$KEY" ]] || return 0
  mkdir -p "$to"
  # Files of two versions of one package must not mix.
  for entry in "$from"/[!@]* "$from"/@*/*; do
    [[ $entry == "$from/bin" || ! -e $to/${entry#"$from"/} ]] || rm -rf "${to:?}/${entry#"$from"/}"
  done
  cp -R --remove-destination "$from/." "$to" || return
  if grep -qs '"hasInstallScript"' "$to/.package-lock.json" && [[ $KIND == npm ]]; then
    (cd /workspace && npm rebuild --no-update-notifier) >/tmp/rebuild.log 2>&1 || tail -n 20 /tmp/rebuild.log >&2
  fi
  echo "$KEY" >"$to/.set"
}
adopt || exit
