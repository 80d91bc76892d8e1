# Each mistake fails the build with its cure, and a sound configuration does not.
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
      github.repos."owner/repo".tokenFile = "/run/secrets/github";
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
        "settings.gateways.other.key_file would put a secret in the Nix store"
        "gateways.prod.hostKey is not set.\nSet it to the line in /etc/ssh/"
      ]
      {
        services.mcp-sandbox = {
          enable = true;
          adminPasswordFile = ./assertions.nix;
          github.repos."owner/repo".tokenFile = ./assertions.nix;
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
            };
            b = {
              user = "nobody";
              unit = "b.service";
            };
          };
          actions.wipe = {
            user = "root";
            description = "";
            argv = [ "true" ];
          };
        };
      }
)
