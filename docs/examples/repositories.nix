{
  services.mcp-sandbox = {
    enable = true;
    git.repos.shop = {
      url = "git@git.example.com:me/shop.git";
      keyFile = "/run/secrets/shop_key";
      # From `ssh-keyscan git.example.com`.
      hostKey = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";
      writeBranches = [ "agent/*" ];
    };
    github.repos."owner/repo" = {
      tokenFile = "/run/secrets/github";
      writeBranches = [ "agent/*" ];
    };
  };
}
