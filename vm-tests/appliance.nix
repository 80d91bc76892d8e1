# A sandbox host, a production host, and a client on the network between them.
{ lib, hostPkgs, ... }:
let
  # nixpkgs' own throw-away keys and certificates.
  keys = import (hostPkgs.path + "/nixos/tests/ssh-keys.nix") hostPkgs;
  certificates = import (hostPkgs.path + "/nixos/tests/common/acme/server/snakeoil-certs.nix");
  inherit (certificates) domain;

  private = source: {
    inherit source;
    mode = "0600";
  };
  password = private (hostPkgs.writeText "password" "the test's password\n");

  reachesSandbox =
    { nodes, ... }:
    {
      networking.hosts.${nodes.sandbox.networking.primaryIPAddress} = [ domain ];
      environment.etc."test/ca.pem".source = certificates.ca.cert;
    };
in
{
  name = "mcp-sandbox-appliance";

  nodes.sandbox =
    { pkgs, ... }:
    {
      imports = [ reachesSandbox ];
      environment.etc = {
        "test/password" = password;
        "test/github-token" = private (hostPkgs.writeText "token" "not-a-real-token-0123456789\n");
        "test/gateway-key" = private keys.snakeOilPrivateKey;
      };
      services.mcp-sandbox = {
        enable = true;
        inherit domain;
        previewDomain = "preview.test";
        github.repos."owner/repo".tokenFile = "/etc/test/github-token";
        # Nothing listens there.
        settings.github.api_url = "http://127.0.0.1:9";
        settings.sandboxes.private_hosts = [
          "localhost:8002"
          "production:9418"
        ];
        sandboxes.templates.own = {
          source = ./common;
          packages = [ (pkgs.writeShellScriptBin "template-tool" "echo from the template") ];
        };
        adminPasswordFile = "/etc/test/password";
        agent.packages = [ (pkgs.writeShellScriptBin "extra-tool" "echo extra") ];
        gateways.prod = {
          address = "production:22";
          hostKey = keys.snakeOilEd25519PublicKey;
          keyFile = "/etc/test/gateway-key";
          unattended = true;
        };
      };
      services.nginx.virtualHosts = lib.genAttrs [ domain "*.preview.test" ] (_: {
        enableACME = false;
        useACMEHost = null;
        sslCertificate = certificates.${domain}.cert;
        sslCertificateKey = certificates.${domain}.key;
      });
    };

  nodes.production =
    { pkgs, ... }:
    let
      service = user: command: {
        wantedBy = [ "multi-user.target" ];
        serviceConfig = {
          User = user;
          StateDirectory = user;
          ExecStart = command;
        };
      };
      users = [
        "site"
        "billing"
        "git"
      ];
    in
    {
      environment.etc."ssh/ssh_host_ed25519_key" = private keys.snakeOilEd25519PrivateKey;
      environment.etc."test/site.env" = private (
        hostPkgs.writeText "site.env" "TOKEN=the-sites-secret\n"
      );
      services.logind.settings.Login.KillUserProcesses = true;
      networking.firewall.allowedTCPPorts = [
        8080
        9418
      ];

      services.mcp-sandbox.gate = {
        enable = true;
        authorizedKeys = [ keys.snakeOilPublicKey ];
        projects.site = {
          user = "site";
          unit = "site.service";
          repository = "git://production/site.git";
          refs = [ "refs/heads/main" ];
          # The repository's own script, so that the agent decides what deployed code tries.
          deploy = [
            "bash"
            "{source}/deploy.sh"
            "{source}"
          ];
          health = [
            "curl"
            "-fsS"
            "http://127.0.0.1:8080/index.html"
          ];
          health_timeout_seconds = 20;
          packages = [
            pkgs.curl
            pkgs.python3
          ];
          readable = "/var/lib/site";
          environmentFile = "/etc/test/site.env";
        };
        projects.billing = {
          user = "billing";
          unit = "billing.service";
          refs = [ "v*" ];
          deploy = [
            "touch"
            "/var/lib/billing/{revision}"
          ];
          approval = true;
        };
        actions.whoami = {
          description = "Say who runs this";
          argv = [
            "id"
            "-un"
          ];
          read_only = true;
        };
      };

      users.users = lib.genAttrs users (name: {
        isSystemUser = true;
        group = name;
      });
      users.groups = lib.genAttrs users (_: { });
      systemd.services = {
        site = service "site" "${pkgs.python3}/bin/python3 -u -m http.server 8080 --directory /var/lib/site/current";
        billing = service "billing" "${pkgs.coreutils}/bin/sleep infinity";
        git =
          lib.recursiveUpdate
            (service "git" "${pkgs.git}/bin/git daemon --export-all --enable=receive-pack --base-path=/var/lib/git")
            {
              serviceConfig.ExecStartPre = "${pkgs.git}/bin/git init --bare --initial-branch=main /var/lib/git/site.git";
            };
      };
    };

  nodes.client = {
    imports = [ reachesSandbox ];
    # Someone who has stolen the gateway key.
    environment.etc."test/gateway-key" = private keys.snakeOilPrivateKey;
    environment.etc."test/known_hosts".text = "production ${keys.snakeOilEd25519PublicKey}\n";
    virtualisation.memorySize = lib.mkForce 512;
  };

  testScript = lib.concatMapStringsSep "\n" builtins.readFile [
    ./common/client.py
    ./appliance.py
  ];
}
