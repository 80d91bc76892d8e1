# shellcheck shell=bash
# Runs in the installer: fetches one set of packages into /packages/sets/$KEY, and runs none of their code.
# $KIND is npm or pip. $WANTED is a package.json, or requirements. The log goes to /packages/runs/$RUN.
mkdir -p /packages/sets /packages/runs
chmod 311 /packages/sets /packages/runs
log=/packages/runs/$RUN
set=/packages/sets/$KEY

fetch() {
  command -v "${KIND/pip/python3}" >/dev/null || { echo "${KIND/pip/python3} is not installed on this host. The owner can add it."; return 1; }
  rm -rf "$set.new" && mkdir "$set.new" && cd "$set.new" || return
  if [[ $KIND == npm ]]; then
    local npm=(npm --ignore-scripts --git=false --no-audit --no-fund --no-update-notifier --fetch-retries=1)
    printf %s "$WANTED" >package.json
    "${npm[@]}" install --package-lock-only --prefer-online >/dev/null || return
    # Before version 11, npm runs the prepare script of such a dependency whatever it is told.
    if grep -E '"resolved": "(git|file)|"link": true' package-lock.json; then
      echo "A dependency is not from the registry. Install it with run_command, in a sandbox with network."
      return 1
    fi
    "${npm[@]}" ci && mkdir -p node_modules
  else
    # A source distribution would have to be built, which runs its code.
    printf %s "$WANTED" >requirements.txt &&
      PYTHONPATH='' python3 -I -m pip install --only-binary :all: --target python --no-compile --retries 1 \
        --disable-pip-version-check --no-warn-script-location --progress-bar off --requirement requirements.txt
  fi && cd / && mv "$set.new" "$set" && echo "$KEY" >>~/sets
}

# The newest 40 sets stay, and the newest 500 logs.
tidy() {
  echo "$RUN" >>~/runs
  head -n -40 ~/sets 2>/dev/null | while read -r old; do rm -rf "/packages/sets/${old:?}" ~/"$old.lock"; done
  head -n -500 ~/runs | while read -r old; do rm -f "/packages/runs/$old".{ok,failed}; done
  tail -n 40 ~/sets >~/kept 2>/dev/null && mv ~/kept ~/sets
  tail -n 500 ~/runs >~/kept && mv ~/kept ~/runs
  [[ $outcome == cached ]] || (($(du -smc ~/.npm ~/.cache 2>/dev/null | tail -n 1 | cut -f 1) < 1024)) || rm -rf ~/.npm ~/.cache
}

# Also when the time limit ends it, the sandbox that waits must learn of that.
trap 'touch "$log.failed"; exit 1' TERM
exec 9>~/"$KEY.lock"
flock 9
if [[ -d $set ]]; then
  outcome=cached
  echo "Taken from the cache." >"$log"
elif fetch >"$log" 2>&1; then
  outcome=ok
else
  outcome=failed
  rm -rf "$set.new" ~/"$KEY.lock"
fi
tail -c 4000 "$log"
mv "$log" "$log.${outcome/cached/ok}"
exec 9>~/tidy.lock
flock 9
tidy
[[ $outcome != failed ]]
