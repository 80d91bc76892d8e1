# The sandbox role's server: it holds every secret, and runs nothing of the agent's.
{
  config,
  lib,
  pkgs,
  ...
}:
let
  inherit (lib) mkOption types;
  common = import ./common.nix { inherit lib pkgs; };
  cfg = config.services.mcp-sandbox;

  inherit (common) secretOption;

  secrets = lib.filterAttrs (_: secret: secret.file != null) cfg.secrets;
  credential = common.credential cfg.secrets;

  # Every `*_file` key of the settings names a secret too.
  secretSettings = lib.collect (found: found ? option) (
    lib.mapAttrsRecursiveCond (value: !lib.isDerivation value) (
      path: file:
      lib.optionalAttrs (lib.hasSuffix "_file" (lib.last path)) {
        option = "settings.${lib.showOption path}";
        inherit file;
      }
    ) cfg.settings
  );

  configFile =
    common.checkedConfig "mcp-sandbox.toml" cfg.settings (lib.getExe cfg.package)
      "check-config --static";
in
{
  options.services.mcp-sandbox = {
    enable = lib.mkEnableOption "the MCP server and the agent's workspace on this host";

    adminPasswordFile = secretOption ''
      A file with the admin password, or its Argon2 hash. Without one, a password is generated, and
      root can read it in `/var/lib/mcp-sandbox/initial-admin-password`.'';

    notify.urlFile = secretOption "A file with the URL to which [notifications](console.md#notifications) are sent.";

    gateways = mkOption {
      default = { };
      description = "Production hosts. Each name is the prefix of its tools, as in `prod_deploy`.";
      type = types.attrsOf (
        types.submodule {
          options = {
            address = mkOption {
              type = types.str;
              example = "prod.example.com:22";
              description = "Where its sshd listens.";
            };
            user = mkOption {
              type = types.str;
              default = "mcp-gate";
              description = "The gate's account there.";
            };
            hostKey = mkOption {
              type = types.nullOr types.str;
              default = null;
              description = "Its public SSH host key. Required: there is no trust on first use.";
            };
            unattended = mkOption {
              type = types.bool;
              default = false;
              description = "Whether Claude Code may deploy without asking a person each time, as `claude -p` needs. Production's own approval still holds.";
            };
            keyFile = secretOption "The private key to sign in with. Without one, the server makes a key, and `mcp-sandbox gateway key` prints its public half.";
          };
        }
      );
    };

    secrets = mkOption {
      internal = true;
      type = types.attrsOf types.raw;
      description = "By credential name: the `option` that names a secret, and its `file` or null.";
    };

    settings = mkOption {
      inherit (common.toml) type;
      default = { };
      example = lib.literalExpression "{ limits.calls_per_minute = 600; agent.env.TZ = \"UTC\"; }";
      description = "Any key of the server's [configuration file](configuration.md). The build fails if the server would refuse it.";
    };
  };

  config = lib.mkIf cfg.enable {
    assertions =
      map ({ option, file }: {
        assertion = lib.isString file && lib.hasPrefix "/" file && !lib.hasPrefix builtins.storeDir file;
        message = ''
          services.mcp-sandbox.${option} would put a secret in the Nix store, which the agent can read, or is not an absolute path.
          Write a quoted path to a file that you put on the host yourself, such as "/run/secrets/name".
        '';
      }) (lib.attrValues secrets ++ secretSettings)
      ++ lib.mapAttrsToList (name: gateway: {
        assertion = gateway.hostKey != null;
        message = ''
          services.mcp-sandbox.gateways.${name}.hostKey is not set.
          Set it to the line in /etc/ssh/ssh_host_ed25519_key.pub on that host.
        '';
      }) cfg.gateways;

    services.mcp-sandbox.secrets = {
      admin-password = {
        option = "adminPasswordFile";
        file = cfg.adminPasswordFile;
      };
      notify-url = {
        option = "notify.urlFile";
        file = cfg.notify.urlFile;
      };
    }
    // lib.concatMapAttrs (name: gateway: {
      "gateway-${name}" = {
        option = "gateways.${name}.keyFile";
        file = gateway.keyFile;
      };
    }) cfg.gateways;

    services.mcp-sandbox.settings = {
      listen = lib.mkDefault "127.0.0.1:8750";
      state_dir = "/var/lib/mcp-sandbox";
      admin_password_file = credential "admin-password";
      notify.url_file = credential "notify-url";
      gateways = lib.mapAttrs (name: gateway: {
        inherit (gateway) address user;
        unattended = lib.mkIf gateway.unattended true;
        host_key = lib.mkIf (gateway.hostKey != null) gateway.hostKey;
        key_file = credential "gateway-${name}";
      }) cfg.gateways;
    };

    users = common.systemUser "mcp-sandbox" { };

    # With these, `sudo mcp-sandbox doctor` needs no flag.
    environment.systemPackages = [ cfg.package.out ];
    environment.etc."mcp-sandbox/config.toml".source = configFile;

    # systemd holds the port, so the agent cannot take it while the server restarts.
    systemd.sockets.mcp-sandbox = {
      wantedBy = [ "sockets.target" ];
      listenStreams = [ cfg.settings.listen ];
      socketConfig.TriggerLimitIntervalSec = 0;
      socketConfig.FreeBind = true;
      partOf = [ "mcp-sandbox-address.service" ];
    };

    # A switch never restarts a socket that has changed. It restarts this, and the socket follows.
    systemd.services.mcp-sandbox-address = {
      description = "mcp-sandbox: the address of its socket";
      wantedBy = [ "multi-user.target" ];
      restartTriggers = [ cfg.settings.listen ];
      stopIfChanged = false;
      serviceConfig = common.hardening // {
        Type = "oneshot";
        RemainAfterExit = true;
        ExecStart = "${pkgs.coreutils}/bin/true";
        DynamicUser = true;
      };
    };

    systemd.services.mcp-sandbox = {
      description = "mcp-sandbox server";
      wantedBy = [ "multi-user.target" ];
      requires = [
        "mcp-sandbox.socket"
        "mcp-sandbox-runner.socket"
      ];
      after = [
        "mcp-sandbox.socket"
        "mcp-sandbox-runner.socket"
      ];
      # A switch would otherwise stop the socket along with the service.
      stopIfChanged = false;
      startLimitIntervalSec = 0;
      serviceConfig = common.hardening // {
        Type = "notify";
        ExecStart = "${lib.getExe cfg.package} serve --socket-activated --config ${configFile}";
        Restart = "always";
        RestartSec = 1;
        User = "mcp-sandbox";
        Group = "mcp-sandbox";
        StateDirectory = "mcp-sandbox";
        StateDirectoryMode = "0700";
        LoadCredential = lib.mapAttrsToList (name: secret: "${name}:${toString secret.file}") secrets;
        LimitNOFILE = 8192;
        OOMScoreAdjust = -500;
        # A git that is killed for memory must not take the server with it.
        OOMPolicy = "continue";
        PrivateUsers = true;
        ProcSubset = "pid";
        RestrictAddressFamilies = [
          "AF_INET"
          "AF_INET6"
          "AF_UNIX"
        ];
      };
    };
  };
}
