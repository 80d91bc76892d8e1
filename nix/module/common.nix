{ lib, pkgs }:
let
  withoutNulls = lib.filterAttrsRecursive (_: value: value != null);
in
rec {
  toml = pkgs.formats.toml { };

  # A TOML file that does not build unless the program's own check accepts it.
  checkedConfig =
    name: settings: program: check:
    pkgs.runCommandLocal name { } ''
      cp ${toml.generate "unchecked-${name}" (withoutNulls settings)} "$out"
      ${lib.optionalString (pkgs.stdenv.buildPlatform.canExecute pkgs.stdenv.hostPlatform) ''${program} --config "$out" ${check}''}
    '';

  secretOption =
    description:
    lib.mkOption {
      type = lib.types.nullOr (lib.types.either lib.types.str lib.types.path);
      default = null;
      description = "${description} Give it as a string, outside the Nix store. Only root needs to be able to read it.";
    };

  # Where the server finds one of `services.mcp-sandbox.secrets`, if that is set.
  credential =
    secrets: name:
    lib.mkIf (secrets.${name}.file != null) "/run/credentials/mcp-sandbox.service/${name}";

  # For a unit that reads what it is given, and needs no privilege for anything else.
  hardening = {
    CapabilityBoundingSet = "";
    DevicePolicy = "closed";
    LockPersonality = true;
    MemoryDenyWriteExecute = true;
    NoNewPrivileges = true;
    PrivateDevices = true;
    PrivateTmp = true;
    ProtectClock = true;
    ProtectControlGroups = true;
    ProtectHome = true;
    ProtectHostname = true;
    ProtectKernelLogs = true;
    ProtectKernelModules = true;
    ProtectKernelTunables = true;
    ProtectProc = "invisible";
    ProtectSystem = "strict";
    RemoveIPC = true;
    RestrictNamespaces = true;
    RestrictRealtime = true;
    RestrictSUIDSGID = true;
    SystemCallArchitectures = "native";
    SystemCallErrorNumber = "EPERM";
    SystemCallFilter = [
      "@system-service"
      "~@privileged"
      "~@resources"
    ];
    UMask = "0077";
  };

  # A socket that one group may connect to. No flood of connections makes systemd give it up.
  socketFor = group: path: {
    wantedBy = [ "sockets.target" ];
    listenStreams = [ path ];
    socketConfig = {
      SocketGroup = group;
      SocketMode = "0660";
      TriggerLimitIntervalSec = 0;
    };
  };

  groupsOf =
    config: name:
    [ config.users.users.${name}.group ]
    ++ lib.attrNames (lib.filterAttrs (_: group: lib.elem name group.members) config.users.groups);

  # The names in a setting that may be a list, or a string with spaces.
  words = value: lib.filter (word: word != "") (lib.splitString " " (toString value));

  systemUser = name: settings: {
    users.${name} = {
      isSystemUser = true;
      group = name;
    }
    // settings;
    groups.${name} = { };
  };

  # The default user of a project or an action. A name that is too long ends in its hash, so that no two share a user.
  ownUser =
    name:
    if lib.stringLength name <= 26 then
      "gate-${name}"
    else
      "gate-${lib.substring 0 17 name}-${lib.substring 0 8 (builtins.hashString "sha256" name)}";
}
