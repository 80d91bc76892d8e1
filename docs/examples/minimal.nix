{
  services.mcp-sandbox = {
    enable = true;
    domain = "sandbox.example.com";
  };
  security.acme.acceptTerms = true;
}
