# From a fault on production to its approved fix, through MCP alone. Production is also the git host.
{ lib, hostPkgs, ... }:
let
  # nixpkgs' own throw-away keys.
  keys = import (hostPkgs.path + "/nixos/tests/ssh-keys.nix") hostPkgs;
  private = source: {
    inherit source;
    mode = "0600";
  };
in
{
  name = "mcp-sandbox-repair";

  nodes.sandbox = {
    environment.etc = {
      "test/password" = private (hostPkgs.writeText "password" "the test's password\n");
      "test/key" = private keys.snakeOilPrivateKey;
      "test/notify" = private (hostPkgs.writeText "notify" "http://127.0.0.1:9911/topic\n");
    };
    services.mcp-sandbox = {
      enable = true;
      adminPasswordFile = "/etc/test/password";
      notify.urlFile = "/etc/test/notify";
      # A passkey needs a host name.
      settings.public_url = "http://localhost:8750";
      gateways.prod = {
        address = "production:22";
        hostKey = keys.snakeOilEd25519PublicKey;
        keyFile = "/etc/test/key";
      };
      git.repos.shop = {
        url = "git@production:shop.git";
        hostKey = keys.snakeOilEd25519PublicKey;
        keyFile = "/etc/test/key";
        writeBranches = [ "agent/*" ];
      };
    };
  };

  nodes.production =
    { pkgs, ... }:
    {
      environment.etc."ssh/ssh_host_ed25519_key" = private keys.snakeOilEd25519PrivateKey;
      environment.systemPackages = [ pkgs.git ];

      services.mcp-sandbox.gate = {
        enable = true;
        authorizedKeys = [ keys.snakeOilPublicKey ];
        # The Ed25519 key whose seed is all zeros.
        approvers = [
          "passkey http://localhost:8750 cGhvbmU MCowBQYDK2VwAyEAO2onvM62pC1io6jQKm8Nc2UyFXcd4kOmOsBIoYtZ2ik phone"
        ];
        projects.shop = {
          user = "shop";
          unit = "shop.service";
          repository = "/var/lib/git/shop.git";
          refs = [
            "refs/heads/main"
            "refs/heads/agent/*"
          ];
          deploy = [
            "bash"
            "-ec"
            "ln -sfn $0 /var/lib/shop/current; systemctl restart shop.service"
            "{source}"
          ];
          health = [
            "curl"
            "-fsS"
            "http://127.0.0.1:8080/100"
          ];
          packages = [ pkgs.curl ];
          approval = true;
        };
      };

      users.users = {
        shop = {
          isSystemUser = true;
          group = "shop";
        };
        git = {
          isSystemUser = true;
          group = "git";
          home = "/var/lib/git";
          shell = "${pkgs.git}/bin/git-shell";
          openssh.authorizedKeys.keys = [ keys.snakeOilPublicKey ];
        };
      };
      users.groups = lib.genAttrs [ "shop" "git" ] (_: { });
      systemd.services.shop = {
        wantedBy = [ "multi-user.target" ];
        serviceConfig = {
          User = "shop";
          StateDirectory = "shop";
          ExecStart = "${pkgs.python3}/bin/python3 -u /var/lib/shop/current/app.py";
        };
      };
    };

  testScript = lib.concatMapStringsSep "\n" builtins.readFile [
    ./common/client.py
    ./repair.py
  ];
}
