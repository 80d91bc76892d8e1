{ lib, ... }:
{
  name = "mcp-sandbox-minimal";
  nodes.sandbox.services.mcp-sandbox.enable = true;
  testScript = lib.concatMapStringsSep "\n" builtins.readFile [
    ./common/client.py
    ./minimal.py
  ];
}
