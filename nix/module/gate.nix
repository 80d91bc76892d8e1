# The production role: an account that can only talk to the gate, and a unit for each thing that it can have run.
{
  config,
  lib,
  pkgs,
  extendModules,
  ...
}:
let
  common = import ./common.nix { inherit lib pkgs; };
  cfg = config.services.mcp-sandbox.gate;
  program = "${lib.getOutput "gate" config.services.mcp-sandbox.package}/bin/mcp-sandbox-gate";

  account = "mcp-gate";
  stateDir = "/var/lib/mcp-sandbox-gate";
  keys = map lib.trim cfg.authorizedKeys;

  targetsOf =
    kind:
    lib.mapAttrsToList (
      name: target: {
        inherit kind name target;
        option = "services.mcp-sandbox.gate.${kind}s.${name}";
      }
    );
  targets = targetsOf "project" cfg.projects ++ targetsOf "action" cfg.actions;
  withUnit = lib.filter (project: project.unit != null) (lib.attrValues cfg.projects);

  unitName = serves: "mcp-sandbox-gate-${lib.replaceStrings [ ":" ] [ "-" ] serves}";
  socketPath = serves: "/run/${unitName serves}.sock";
  # A path is not copied to the store by toString, so the assertion below comes in time.
  fileOf =
    option: key: target:
    lib.mapNullable toString (
      if target.${option} or null != null then target.${option} else target.${key} or null
    );
  secretsOf = fileOf "environmentFile" "env_file";
  settingsOf =
    kind:
    lib.mapAttrs (
      name: target:
      removeAttrs target [
        "user"
        "packages"
        "environmentFile"
        "tokenFile"
      ]
      // {
        env_file = secretsOf target;
        token_file = fileOf "tokenFile" "token_file" target;
        socket = socketPath "${kind}:${name}";
      }
    );

  configFile = common.checkedConfig "mcp-sandbox-gate.toml" {
    state_dir = stateDir;
    inherit (cfg) approvers;
    approval_timeout_seconds = cfg.approvalTimeoutSeconds;
    journal_socket = socketPath "journal";
    projects = settingsOf "project" cfg.projects;
    actions = settingsOf "action" cfg.actions;
  } program "check";

  # The whitelist script: the gate, bound to its list.
  wrapper = pkgs.writeShellScriptBin "mcp-sandbox-gate" ''
    export PATH=${
      lib.makeBinPath [
        pkgs.gitMinimal
        pkgs.git-lfs
        config.programs.ssh.package
        pkgs.coreutils
      ]
    }
    exec ${program} --config ${configFile} "$@"
  '';

  # Connecting to the socket starts the unit, which runs one listed command. That is the account's only right.
  helper = serves: directory: service: {
    sockets.${unitName serves} = lib.mkMerge [
      (common.socketFor account (socketPath serves))
      { socketConfig.Accept = true; }
    ];
    services."${unitName serves}@" = lib.mkMerge [
      service
      {
        description = "mcp-sandbox gate: a command of ${serves}";
        # A deploy may itself switch the system.
        restartIfChanged = false;
        unitConfig.CollectMode = "inactive-or-failed";
        serviceConfig = {
          ExecStart = "${program} --config ${configFile} step ${serves} ${directory}";
          StandardInput = "socket";
          StandardOutput = "journal";
          # If the helper is killed, going back waits until its processes have gone.
          TimeoutStopSec = 5;
        };
      }
    ];
  };

  targetHelper =
    {
      kind,
      name,
      target,
      ...
    }:
    helper "${kind}:${name}" "/var/lib/mcp-sandbox-work/${name}" {
      path = target.packages ++ [ pkgs.bashInteractive ];
      serviceConfig = {
        User = target.user;
        StateDirectory = "mcp-sandbox-work/${name}";
        # A service under another user can be pointed at an unpacked commit.
        StateDirectoryMode = "0711";
      }
      // lib.optionalAttrs (secretsOf target != null) {
        LoadCredential = "env_file:${secretsOf target}";
        # In place of a file that is missing, so that the helper starts and can say so.
        SetCredential = "env_file:missing";
      };
    };

  # Reading one unit's journal takes the right to read them all, which deployed code must not have.
  journalHelper = helper "journal" "/" {
    serviceConfig = common.hardening // {
      DynamicUser = true;
      SupplementaryGroups = [ "systemd-journal" ];
      RestrictAddressFamilies = [ "AF_UNIX" ];
    };
  };

  helpers = [ journalHelper ] ++ map targetHelper targets;

  # The defaults give way to an owner who has declared a user of that name.
  ownUsers = map (
    { name, target, ... }:
    common.systemUser target.user (
      lib.mapAttrs (_: lib.mkDefault) {
        isSystemUser = true;
        group = target.user;
        home = "/var/lib/mcp-sandbox-work/${name}";
      }
    )
  ) (lib.filter ({ name, target, ... }: target.user == common.ownUser name) targets);

  withoutGate = extendModules {
    modules = [ { services.mcp-sandbox.gate.enable = lib.mkOverride 0 false; } ];
  };
in
{
  config = lib.mkIf cfg.enable {
    assertions =
      map (key: {
        assertion = builtins.match "(ssh|ecdsa|sk)-[a-z0-9@.-]+ [A-Za-z0-9+/=]+( [^\n\r]*)?" key != null;
        message = ''
          services.mcp-sandbox.gate.authorizedKeys has an entry that is not one bare public key: ${key}
          Remove any options in front of the key type. The module adds restrict and the forced command itself.
        '';
      }) keys
      ++ lib.concatMap ({ option, target, ... }: [
        {
          assertion = config.users.users ? ${target.user} && target.user != account;
          message = ''
            ${option}.user is "${target.user}", which is not a declared user, or is the gate's own account.
            Give it a user of its own, under users.users.
          '';
        }
        {
          assertion =
            !builtins.isPath (target.environmentFile or null)
            && !lib.hasPrefix builtins.storeDir (toString (secretsOf target));
          message = ''
            ${option}.environmentFile would put a secret in the Nix store.
            Give it as a string, such as "/run/secrets/app.env".
          '';
        }
        {
          assertion =
            !builtins.isPath (target.tokenFile or null)
            && !lib.hasPrefix builtins.storeDir (toString (fileOf "tokenFile" "token_file" target));
          message = ''
            ${option}.tokenFile would put a secret in the Nix store.
            Give it as a string, such as "/run/secrets/app-token".
          '';
        }
        {
          assertion =
            builtins.match "[a-z]+://[^/]*:[^/]*@.*|https?://[^/]*@.*" (toString (target.repository or null))
            == null;
          message = ''
            ${option}.repository holds credentials, and would put that secret in the Nix store.
            Put the token in a file, and name that in tokenFile.
          '';
        }
      ]) targets;

    warnings =
      map (
        { option, ... }:
        "${option} runs as root. Its commands, and any code that they deploy, can then approve their own jobs."
      ) (lib.filter ({ target, ... }: target.user == "root" && !(target.read_only or false)) targets)
      ++ lib.optional (
        !lib.allUnique (map (project: project.user) withUnit)
      ) "Two projects of services.mcp-sandbox.gate share a user, so each can restart the other's unit.";

    # sshd runs a forced command through the account's shell. This one reads no start-up file,
    # and in this home, nobody can add a key.
    users = lib.mkMerge (
      [
        (common.systemUser account {
          home = "/var/empty";
          shell = "${pkgs.dash}/bin/dash";
          openssh.authorizedKeys.keys = map (key: ''restrict,command="${lib.getExe wrapper}" ${key}'') keys;
        })
      ]
      ++ ownUsers
    );

    services.openssh = {
      enable = true;
      # Also holds for a key that gets onto the account in some other way.
      extraConfig = lib.mkAfter ''
        Match User ${account}
          ForceCommand ${lib.getExe wrapper}
          AuthenticationMethods publickey
          DisableForwarding yes
          PermitTTY no
          PermitTunnel no
          PermitUserRC no
        Match All
      '';
    };

    environment.systemPackages = [ wrapper ];
    environment.etc."mcp-sandbox/gate.toml".source = configFile;

    systemd = {
      tmpfiles.rules = [ "d ${stateDir} 0700 ${account} ${account}" ];
      sockets = lib.mkMerge (lib.catAttrs "sockets" helpers);
      services = lib.mkMerge (lib.catAttrs "services" helpers);
    };

    # On 26.05, polkit comes with a setuid pkexec, which the gate does not need.
    security.wrappers = lib.mkIf (withUnit != [ ]) {
      pkexec.enable = lib.mkDefault withoutGate.config.security.polkit.enable;
    };

    security.polkit = lib.mkIf (withUnit != [ ]) {
      enable = true;
      extraConfig = ''
        polkit.addRule(function (action, subject) {
          var own = ${builtins.toJSON (map (project: { inherit (project) user unit; }) withUnit)};
          var verbs = ["restart", "try-restart", "reload", "reload-or-restart"];
          if (action.id == "org.freedesktop.systemd1.manage-units"
              && verbs.indexOf(action.lookup("verb")) >= 0
              && own.some(function (project) { return project.user == subject.user && project.unit == action.lookup("unit"); })) {
            return polkit.Result.YES;
          }
        });
      '';
    };
  };
}
