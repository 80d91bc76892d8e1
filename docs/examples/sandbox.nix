{ pkgs, ... }:
{
  services.mcp-sandbox = {
    enable = true;
    domain = "sandbox.example.com";
    agent.packages = [ pkgs.sqlite ];
    gateways.prod = {
      address = "prod.example.com:22";
      # From /etc/ssh/ssh_host_ed25519_key.pub on production.
      hostKey = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";
    };
  };

  security.acme.acceptTerms = true;
  security.acme.defaults.email = "owner@example.com";
}
