# The production role's options. Keys that are not declared here pass through to the gate's file.
{ lib, pkgs, ... }:
let
  inherit (lib) mkOption types;
  common = import ./common.nix { inherit lib pkgs; };

  optional =
    type: description:
    mkOption {
      type = types.nullOr type;
      default = null;
      inherit description;
    };
  argv = types.listOf (types.coercedTo types.path (path: "${path}") types.str);

  runsAs =
    options:
    types.attrsOf (
      types.submodule (
        { name, ... }: {
          freeformType = common.toml.type;
          options = options // {
            user = mkOption {
              type = types.str;
              default = common.ownUser name;
              defaultText = "gate-NAME";
              description = "The user that its commands run as. The module creates the default one. Any other must exist.";
            };
            packages = mkOption {
              type = types.listOf types.package;
              default = [ ];
              description = "Programs on its commands' `PATH`, beside bash, coreutils, findutils, grep, sed and systemd.";
            };
            approval = mkOption {
              type = types.bool;
              default = false;
              description = "Whether a change waits for the owner's approval.";
            };
          };
        }
      )
    );
in
{
  options.services.mcp-sandbox.gate = {
    enable = lib.mkEnableOption "the gate, through which a sandbox host inspects and deploys on this one";

    authorizedKeys = mkOption {
      type = types.listOf types.str;
      default = [ ];
      description = "Bare public keys, as `mcp-sandbox gateway key` prints them. The module adds the restrictions.";
    };

    approvers = mkOption {
      type = types.listOf types.str;
      default = [ ];
      description = "Passkeys that may approve, as `/admin/passkeys` shows them. Without any, only root on this host can.";
    };

    approvalTimeoutSeconds = mkOption {
      type = types.ints.between 1 86400;
      default = 900;
      description = "How long a job waits for approval.";
    };

    projects = mkOption {
      default = { };
      description = "What the agent may inspect and deploy. Every other [project key](production.md#projects) works here too.";
      type = runsAs {
        unit = optional (types.strMatching "[A-Za-z0-9:_.@-]+\\.[a-z]+") "Its systemd unit, such as `app.service`. Gives status, logs and restart, and lets `user` restart it.";
        repository = optional types.str "The git URL or path that is fetched before each deploy.";
        tokenFile = optional (types.either types.str types.path) "The token for an `https://` repository. Give it as a string, outside the Nix store. Only `mcp-gate` may be able to read it.";
        refs = optional (types.listOf types.str) "The refs that may be deployed, such as `refs/heads/main` or `refs/tags/v*`. The first is the default.";
        deploy = optional argv "The command that makes a revision live. It can use `{source}` and `{revision}`.";
        health = optional argv "A command that succeeds once the project is healthy. If it never does, the deploy is rolled back.";
        status = optional argv "Replaces the unit's status.";
        logs = optional argv "Replaces the unit's journal. It can use `{lines}`.";
        restart = optional argv "Replaces the restart of the unit.";
        submodules = optional (types.listOf types.str) "The URLs that submodules may come from. A `*` matches within one path segment.";
        environmentFile = optional (types.either types.str types.path) "Secret variables for its commands, as `NAME=VALUE` lines. Their values are masked in its output and logs. Give it as a string, outside the Nix store. Only root needs to be able to read it.";
        readable = optional types.str "The directory below which the agent may read files.";
      };
    };

    actions = mkOption {
      default = { };
      description = "Your own commands. Each becomes a tool. Every other [action key](production.md#actions) works here too.";
      type = runsAs {
        description = mkOption {
          type = types.str;
          description = "The tool's description, which the model reads.";
        };
        argv = mkOption {
          type = argv;
          description = "The command, with `{name}` for each of its `params`.";
        };
        read_only = mkOption {
          type = types.bool;
          default = false;
          description = "Whether it changes nothing. It then needs only the scope `prod:read`.";
        };
      };
    };
  };
}
