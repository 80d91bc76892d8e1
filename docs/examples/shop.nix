{ pkgs, ... }:
{
  services.mcp-sandbox.gate = {
    enable = true;
    authorizedKeys = [
      "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    ];
    projects.shop = {
      user = "shop";
      unit = "shop.service";
      repository = "git@git.example.com:me/shop.git";
      git_env.GIT_SSH_COMMAND = "ssh -i /var/lib/mcp-sandbox-gate/shop_key";
      refs = [ "refs/heads/main" ];
      deploy = [
        "sh"
        "/etc/mcp-sandbox/deploy-shop"
        "{source}"
      ];
      health = [
        "curl"
        "-fsS"
        "http://127.0.0.1:8080/"
      ];
      packages = [
        pkgs.curl
        pkgs.sqlite
      ];
      environmentFile = "/var/lib/secrets/shop.env";
      approval = true;
    };
  };
  environment.etc."mcp-sandbox/deploy-shop".text = builtins.readFile ./deploy-shop;
  # From `ssh-keyscan git.example.com`.
  programs.ssh.knownHosts."git.example.com".publicKey =
    "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

  users.users.shop = {
    isSystemUser = true;
    group = "shop";
  };
  users.groups.shop = { };
  systemd.services.shop = {
    wantedBy = [ "multi-user.target" ];
    serviceConfig = {
      User = "shop";
      StateDirectory = "shop";
      WorkingDirectory = "/var/lib/shop";
      EnvironmentFile = "/var/lib/secrets/shop.env";
      ExecStart = "${pkgs.python3}/bin/python3 -u current/app.py";
    };
  };
}
