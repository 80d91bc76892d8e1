# Each mistake fails the build with a message that says how to fix it, and a sound configuration does not.
{
  pkgs,
  evaluate,
  verdict,
}:
let
  inherit (pkgs) lib;
  key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

  # Each expected text must be in exactly one message, and there must be no other.
  check =
    expected: module:
    let
      inherit (evaluate module) config;
      messages =
        map (failed: failed.message) (lib.filter (each: !each.assertion) config.assertions)
        ++ config.warnings;
      fits =
        lib.length messages == lib.length expected
        && lib.all (text: lib.count (lib.hasInfix text) messages == 1) expected;
    in
    lib.optional (!fits) "Expected ${builtins.toJSON expected}, but got ${builtins.toJSON messages}";

  server = host: {
    imports = [ host ];
    services.mcp-sandbox.enable = true;
  };
  withMemory = size: server { services.mcp-sandbox.agent.memoryMax = size; };
  gate = host: {
    imports = [ host ];
    services.mcp-sandbox.gate.enable = true;
  };
in
verdict "assertions" (
  check [ ] {
    security.acme = {
      acceptTerms = true;
      defaults.email = "owner@example.com";
      certs."preview.example.net".dnsProvider = "rfc2136";
    };
    services.mcp-sandbox = {
      enable = true;
      domain = "sandbox.example.com";
      previewDomain = "preview.example.net";
      adminPasswordFile = "/run/secrets/password";
      sandboxes.kubernetes = {
        enable = true;
        kubeconfigFile = "/run/secrets/kubeconfig";
        image = "node:24";
      };
      github.repos."owner/repo".tokenFile = "/run/secrets/github";
      git.repos.site = {
        url = "https://git.example.com/me/site.git";
        tokenFile = "/run/secrets/site";
      };
      gateways.prod = {
        address = "prod";
        hostKey = key;
        keyFile = "/run/secrets/key";
      };
      gate = {
        enable = true;
        authorizedKeys = [ "${key} a comment\n" ];
        projects.app = {
          user = "nobody";
          repository = "ssh://git@example.com:22/app.git";
        };
      };
    };
  }
  ++
    check
      [
        "adminPasswordFile would put a secret in the Nix store"
        "gateways.prod.keyFile would put a secret in the Nix store"
        "tokenFile would put a secret in the Nix store"
        "git.repos.site.keyFile would put a secret in the Nix store"
        "settings.gateways.other.key_file would put a secret in the Nix store"
        "gateways.prod.hostKey is not set.\nSet it to the line in /etc/ssh/"
      ]
      {
        services.mcp-sandbox = {
          enable = true;
          adminPasswordFile = ./assertions.nix;
          github.repos."owner/repo".tokenFile = ./assertions.nix;
          git.repos.site = {
            url = "git@git.example.com:me/site.git";
            keyFile = ./assertions.nix;
          };
          gateways.prod = {
            address = "prod";
            keyFile = "${pkgs.writeText "key" "secret"}";
          };
          settings.gateways.other.key_file = pkgs.writeText "key" "secret";
        };
      }
  ++
    check
      [
        "not one bare public key: command="
        "not one bare public key: ${key}\n${key}"
        ''projects.own.user is "mcp-gate"''
        ''projects.typo.user is "nobdy"''
        "projects.typo.repository holds credentials"
        "projects.a.environmentFile would put a secret in the Nix store"
        "projects.b.environmentFile would put a secret in the Nix store"
        "projects.c.tokenFile would put a secret in the Nix store"
        "actions.wipe runs as root"
        "share a user"
        "AllowUsers keeps the gate out"
      ]
      {
        services.openssh.settings.AllowUsers = [ "admin" ];
        services.mcp-sandbox.gate = {
          enable = true;
          authorizedKeys = [
            ''command="sh" ${key}''
            "${key}\n${key}"
          ];
          projects = {
            own.user = "mcp-gate";
            typo = {
              user = "nobdy";
              repository = "https://user:token@example.com/app.git";
            };
            a = {
              user = "nobody";
              unit = "a.service";
              environmentFile = ./assertions.nix;
            };
            b = {
              user = "nobody";
              unit = "b.service";
              env_file = "${pkgs.writeText "env" "KEY=secret"}";
            };
            c = {
              repository = "https://example.com/app.git";
              tokenFile = ./assertions.nix;
            };
          };
          actions.wipe = {
            user = "root";
            description = "";
            argv = [ "true" ];
          };
        };
      }
  ++
    check
      [
        "previewDomain needs services.mcp-sandbox.domain"
        "allowed-users keeps the agent from the Nix daemon"
      ]
      (server {
        services.mcp-sandbox.previewDomain = "preview.example.net";
        nix.settings.allowed-users = [ "@wheel" ];
      })
  ++
    check
      [
        "github.repos.\"owner/repo\".tokenFile is not set"
        "a wildcard certificate"
        "Exactly one of the options"
      ]
      (server {
        security.acme.acceptTerms = true;
        services.mcp-sandbox = {
          domain = "sandbox.example.com";
          previewDomain = "preview.example.net";
          github.repos."owner/repo" = { };
        };
      })
  ++
    check
      [
        "templates.go has an image"
        ''storage.size is "200M"''
        "authFile would put a secret in the Nix store"
      ]
      (server {
        services.mcp-sandbox.sandboxes = {
          storage.size = "200M";
          registries."registry.example.com".authFile = ./assertions.nix;
          templates.go = {
            image = "golang";
            packages = [ pkgs.hello ];
          };
        };
      })
  ++ lib.concatMap (size: check [ ''memoryMax is "${size}"'' ] (withMemory size)) [
    "4GB"
    "4g"
    "4Gi"
    "1,5G"
    "150%"
    "0"
  ]
  ++ lib.concatMap (size: check [ ] (withMemory size)) [
    "1.5G"
    "1G 512M"
    "4294967296"
    "87.5%"
    "100%"
    "infinity"
  ]
  ++ check [ ] (server {
    services.mcp-sandbox.agent.withNix = false;
    nix.settings.allowed-users = [ "@wheel" ];
  })
  ++ check [ ] (server {
    users.users.mcp-agent.extraGroups = [ "users" ];
    nix.settings.allowed-users = [ "@users" ];
  })
  ++ check [ "needs both kubeconfigFile and image" "which a pod does not see" ] (server {
    services.mcp-sandbox.sandboxes = {
      kubernetes.enable = true;
      templates.own.packages = [ pkgs.hello ];
    };
  })
  ++ check [ "the Nix daemon fetches any URL" ] (server {
    services.mcp-sandbox.agent.network = "none";
  })
  ++ check [ "networking.proxy is set" ] (server {
    networking.proxy.default = "http://proxy.lan:3128";
  })
  ++ check [ ] (server {
    networking.proxy.default = "http://proxy.lan:3128";
    services.mcp-sandbox.agent.network = "host";
  })
  ++ lib.optional (
    !lib.hasInfix "IPAddressDeny=link-local"
      (evaluate (server { })).config.systemd.units."nix-daemon.service".text
  ) "The Nix daemon can reach link-local addresses."
  ++ check [ "trusted-users includes mcp-agent" ] (server {
    nix.settings = {
      allowed-users = [ "@wheel" ];
      trusted-users = [ "*" ];
    };
  })
  ++
    check
      [
        "AllowUsers keeps the gate out"
        "AllowGroups keeps the gate out"
        "DenyUsers keeps the gate out. Remove or narrow: mcp-*@*"
        "DenyGroups keeps the gate out. Remove or narrow: mcp-gat?"
        ''Add "mcp-gate" to services.logind.settings.Login.KillExcludeUsers''
      ]
      (gate {
        services.openssh.settings = {
          AllowUsers = [
            "admin@*"
            "mcp-gateway"
          ];
          AllowGroups = [ "wheel" ];
          DenyUsers = [
            "guest"
            "mcp-*@*"
          ];
          DenyGroups = [ "mcp-gat?" ];
        };
        services.logind.settings.Login = {
          KillUserProcesses = true;
          KillExcludeUsers = "admin";
        };
      })
  ++ check [ ] (gate {
    users.groups.ssh.members = [ "mcp-gate" ];
    services.openssh.settings = {
      AllowUsers = [
        "admin"
        "mcp-*@192.0.2.1"
      ];
      AllowGroups = [ "ssh" ];
      DenyUsers = [
        "mcp.gate"
        "*@192.0.2.9"
      ];
    };
    services.logind.settings.Login = {
      KillUserProcesses = true;
      KillOnlyUsers = [ "guest" ];
      KillExcludeUsers = "admin";
    };
  })
)
