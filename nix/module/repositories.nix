# The repositories that the agent's git reaches through the server. server.nix hands their secrets over.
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

  rules = {
    writeBranches = mkOption {
      type = types.listOf types.str;
      default = [ ];
      description = "The branches that may be written, such as `agent/*`. Without any, it is read-only.";
    };
    allowWorkflows = mkOption {
      type = types.bool;
      default = false;
      description = "Whether a commit may change CI workflow files.";
    };
    workflowPaths = mkOption {
      type = types.nullOr (types.listOf types.str);
      default = null;
      description = "The files and directories that count as CI workflows, in place of [the usual ones](git.md#push-rules).";
    };
    maxPushMb = mkOption {
      type = types.ints.between 1 10000;
      default = 100;
      description = "The largest push, and the largest file in it, in MiB.";
    };
  };

  ifSet = value: lib.mkIf (value != null) value;
  ruleSettings = repository: {
    write_branches = repository.writeBranches;
    allow_workflows = repository.allowWorkflows;
    workflow_paths = ifSet repository.workflowPaths;
    max_push_mb = lib.mkDefault repository.maxPushMb;
  };
  credential = common.credential cfg.secrets;
  githubCredential = name: "github-${lib.replaceStrings [ "/" ] [ "+" ] name}";
in
{
  options.services.mcp-sandbox = {
    git.repos = mkOption {
      default = { };
      description = "Repositories on any host, which [plain git](git.md) in a workspace can then use.";
      type = types.attrsOf (
        types.submodule {
          options = rules // {
            url = mkOption {
              type = types.str;
              example = "git@git.example.com:me/site.git";
              description = "Its HTTPS or SSH URL.";
            };
            tokenFile = common.secretOption "For HTTPS: a file with a token or password.";
            username = mkOption {
              type = types.nullOr types.str;
              default = null;
              description = "For HTTPS: the user name for the token, if the host needs one.";
            };
            keyFile = common.secretOption "For SSH: a private key without a passphrase.";
            hostKey = mkOption {
              type = types.nullOr types.str;
              default = null;
              description = "For SSH: the host's public key, as `ssh-keyscan` prints it.";
            };
          };
        }
      );
    };

    github.repos = mkOption {
      default = { };
      description = "Repositories on GitHub, each named `owner/repo`. They get plain git, and the GitHub tools.";
      type = types.attrsOf (
        types.submodule {
          options = rules // {
            tokenFile = common.secretOption "A file with a fine-grained token for this repository. Required.";
            allowMerge = mkOption {
              type = types.bool;
              default = false;
              description = "Whether the agent may merge a pull request from a writable branch.";
            };
          };
        }
      );
    };
  };

  config = lib.mkIf cfg.enable {
    assertions = lib.mapAttrsToList (name: _: {
      assertion = cfg.settings.github.repos.${name}.token_file or null != null;
      message = ''
        services.mcp-sandbox.github.repos."${name}".tokenFile is not set.
        Set it to a file on the host that holds the repository's token.
      '';
    }) cfg.github.repos;

    services.mcp-sandbox.secrets =
      lib.concatMapAttrs (name: repository: {
        "git-token-${name}" = {
          option = "git.repos.${name}.tokenFile";
          file = repository.tokenFile;
        };
        "git-key-${name}" = {
          option = "git.repos.${name}.keyFile";
          file = repository.keyFile;
        };
      }) cfg.git.repos
      // lib.concatMapAttrs (name: repository: {
        ${githubCredential name} = {
          option = "github.repos.\"${name}\".tokenFile";
          file = repository.tokenFile;
        };
      }) cfg.github.repos;

    services.mcp-sandbox.settings = {
      git.repos = lib.mapAttrs (
        name: repository:
        ruleSettings repository
        // {
          inherit (repository) url;
          username = ifSet repository.username;
          host_key = ifSet repository.hostKey;
          token_file = credential "git-token-${name}";
          key_file = credential "git-key-${name}";
        }
      ) cfg.git.repos;
      github.repos = lib.mapAttrs (
        name: repository:
        ruleSettings repository
        // {
          token_file = credential (githubCredential name);
          allow_merge = lib.mkIf repository.allowMerge true;
        }
      ) cfg.github.repos;
    };

    # The package's wrapper has them too, but the package can be replaced.
    systemd.services.mcp-sandbox.path = [
      pkgs.gitMinimal
      pkgs.openssh
    ];
  };
}
