{ services.mcp-sandbox.sandboxes.storage.size = "50G"; }
