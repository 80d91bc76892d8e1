# A file system for all sandboxes and images, with a hard limit for each sandbox.
{
  config,
  lib,
  pkgs,
  ...
}:
let
  inherit (lib) mkOption types;
  cfg = config.services.mcp-sandbox;
  inherit (cfg.sandboxes) storage;

  # Root mounts it where the agent's user can swap nothing for a link.
  mountPoint = "/var/lib/mcp-sandbox-storage";
  file = "${mountPoint}.img";

  # Each sandbox takes two projects, and 200 can be throw-away ones. The rest keep a free one easy to find.
  count = 4 * ((cfg.settings.sandboxes.max or 100) + 200);
  rangeOf = size: first: default: {
    inherit first count;
    megabytes = cfg.settings.sandboxes.sizes.${size}.disk_mb or default;
  };
  # The defaults are those of src/server/sandboxes/settings/mod.rs.
  allRanges = {
    small = rangeOf "small" 100000 2048;
    medium = rangeOf "medium" 200000 8192;
    large = rangeOf "large" 300000 20480;
  };
  ranges = lib.filterAttrs (_: range: range.megabytes > 0) allRanges;

  # A limit of 0 is none. A file counts as 4 KiB at least.
  setLimits = range: ''
    seq -f 'limit -p bhard=${toString range.megabytes}m ihard=${
      toString (range.megabytes * 256)
    } %.0f' \
      ${toString range.first} ${
        toString (range.first + count - 1)
      } | xfs_quota -x ${mountPoint} >/dev/null
  '';

  # As the agent's user. Only root of a user namespace can copy and remove files of any mode and owner.
  moveSandboxes = pkgs.writeShellScript "mcp-sandbox-move-sandboxes" ''
    set -e
    cd /var/lib/mcp-sandbox-runner
    new=${mountPoint}/agent/sandboxes
    unconfined() { ${lib.getExe cfg.package} runner as-root "$@"; }
    if [ -d sandboxes ] && [ ! -L sandboxes ]; then
      # Sandboxes that are there already must not be lost either.
      if [ -e "$new" ] && [ ! -e "$new/.moving" ] && ! rmdir "$new" 2>/dev/null; then
        echo "There are sandboxes both in $PWD/sandboxes and in $new. Remove one of the two." >&2
        exit 1
      fi
      echo "Moving the sandboxes to ${mountPoint}."
      unconfined rm -rf "$new"
      mkdir -p "$new/.moving"
      if ! unconfined cp -a --sparse=always sandboxes/. "$new"; then
        unconfined rm -rf "$new"
        echo "The sandboxes stay where they are, with soft limits. Raise sandboxes.storage.size, and restart the runner." >&2
        exit 0
      fi
      sync -f "$new"
      mv sandboxes moved
    fi
    mkdir -p "$new"
    ln -sfn "$new" sandboxes
    rm -rf "$new/.moving"
    [ ! -e moved ] || unconfined rm -rf moved
  '';
in
{
  options.services.mcp-sandbox.sandboxes.storage.size = mkOption {
    type = types.nullOr (types.strMatching "[1-9][0-9]*[MGT]");
    default = null;
    example = "50G";
    description = "Gives all sandboxes and images a [file system of their own](snapshots.md#hard-limits) of this size, in which each sandbox's `disk_mb` is a hard limit. It can be raised, but not lowered.";
  };

  config = lib.mkIf (cfg.enable && storage.size != null) {
    assertions = [
      {
        assertion = !lib.hasSuffix "M" storage.size || lib.toInt (lib.removeSuffix "M" storage.size) >= 320;
        message = ''
          services.mcp-sandbox.sandboxes.storage.size is "${storage.size}", which is too small for an XFS file system.
          Give it "320M" or more.
        '';
      }
    ];

    systemd.services.mcp-sandbox-storage = {
      description = "mcp-sandbox: the sandboxes' file system and its limits";
      wantedBy = [ "multi-user.target" ];
      unitConfig.RequiresMountsFor = "/var/lib";
      path = [
        pkgs.util-linux
        pkgs.xfsprogs
      ];
      # A restart unmounts nothing, so running sandboxes get new limits and go on.
      stopIfChanged = false;
      serviceConfig = {
        Type = "oneshot";
        RemainAfterExit = true;
      };
      script = ''
        # All of its space is taken at once, so that it never meets a full disk below it.
        if [ ! -e ${file} ]; then
          trap 'rm -f ${file}.new' EXIT
          install -m 600 /dev/null ${file}.new
          fallocate -l ${storage.size} ${file}.new
          mkfs.xfs -qK ${file}.new
          sync ${file}.new
          mv ${file}.new ${file}
        fi
        mkdir -p ${mountPoint}
        mountpoint -q ${mountPoint} || mount -t xfs -o loop,prjquota,nosuid,nodev ${file} ${mountPoint}
        if [ "$(stat -c %s ${file})" -lt "$(numfmt --from=iec ${storage.size})" ]; then
          fallocate -l ${storage.size} ${file}
          losetup --set-capacity "$(findmnt -no SOURCE ${mountPoint})"
          xfs_growfs ${mountPoint} >/dev/null
        fi
        install -d -m 700 -o mcp-agent -g mcp-agent ${mountPoint}/agent
        ${lib.concatMapStrings setLimits (lib.attrValues allRanges)}
        echo ${lib.escapeShellArg (builtins.toJSON ranges)} >${mountPoint}/quotas.json.new
        mv ${mountPoint}/quotas.json.new ${mountPoint}/quotas.json
      '';
    };

    systemd.services.mcp-sandbox-runner = {
      # With `requires`, a change of a limit would restart the runner, and end its jobs.
      wants = [ "mcp-sandbox-storage.service" ];
      after = [ "mcp-sandbox-storage.service" ];
      path = [ pkgs.e2fsprogs ];
      serviceConfig = {
        ExecStartPre = [ "${moveSandboxes}" ];
        TimeoutStartSec = "1h";
        ReadWritePaths = [ "${mountPoint}/agent" ];
      };
    };
  };
}
