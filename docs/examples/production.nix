{ pkgs, ... }:
let
  deploy = pkgs.writeShellScript "deploy-site" ''
    set -eu
    ln -sfn "$1" /var/lib/site/current
    systemctl restart site.service
  '';
in
{
  services.mcp-sandbox.gate = {
    enable = true;
    # From `sudo mcp-sandbox gateway key` on the sandbox host.
    authorizedKeys = [
      "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    ];
    projects.site = {
      user = "site";
      unit = "site.service";
      repository = "https://git.example.com/site.git";
      refs = [ "refs/heads/main" ];
      deploy = [
        deploy
        "{source}"
      ];
      health = [
        "${pkgs.curl}/bin/curl"
        "-fsS"
        "http://127.0.0.1:8080/"
      ];
    };
  };

  # The service that is deployed. Yours goes here.
  users.users.site = {
    isSystemUser = true;
    group = "site";
  };
  users.groups.site = { };
  systemd.services.site = {
    wantedBy = [ "multi-user.target" ];
    serviceConfig = {
      User = "site";
      StateDirectory = "site";
      ExecStart = "${pkgs.python3}/bin/python3 -m http.server 8080 --directory /var/lib/site/current";
    };
  };
}
