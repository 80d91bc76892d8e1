# shellcheck shell=bash
# ssh's ProxyCommand: connects standard input and output to host $2 and port $3, through the HTTP proxy at $1.
host=$2
[[ $host == *:* ]] && host=[$host]
exec 3<>"/dev/tcp/${1%:*}/${1##*:}" || exit
printf 'CONNECT %s:%s HTTP/1.1\r\n\r\n' "$host" "$3" >&3
read -r _ status reason <&3
if [[ $status != 200 ]]; then
  echo "${reason%$'\r'}" >&2
  exit 1
fi
while read -r header <&3 && [[ $header != $'\r' ]]; do :; done
exec 4<&0
cat <&4 >&3 2>/dev/null &
trap 'kill $! 2>/dev/null' EXIT
cat <&3
