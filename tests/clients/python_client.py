"""The official Python client signs in given only the URL, and calls a tool in each era."""

import asyncio
import os
from urllib.parse import parse_qsl, urlsplit

import httpx2
from mcp import Client
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata

ORIGIN = os.environ["SERVER_URL"]


class Memory:
    tokens = None
    client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client_info):
        self.client = client_info


async def main():
    returned = {}

    async def consent(url):
        form = dict(parse_qsl(urlsplit(url).query), password=os.environ["PASSWORD"], grant="host")
        async with httpx2.AsyncClient() as browser:
            response = await browser.post(f"{ORIGIN}/authorize", data=form)
        returned.update(parse_qsl(urlsplit(response.headers["location"]).query))

    async def callback():
        return AuthorizationCodeResult(**returned)

    metadata = OAuthClientMetadata(client_name="Python SDK", redirect_uris=["http://localhost:3030/callback"])
    auth = OAuthClientProvider(f"{ORIGIN}/mcp", metadata, Memory(), consent, callback)
    for mode in ("auto", "legacy"):
        async with (
            httpx2.AsyncClient(auth=auth, timeout=60) as http,
            Client(streamable_http_client(f"{ORIGIN}/mcp", http_client=http), mode=mode) as client,
        ):
            result = await client.call_tool("run_command", {"command": "printf python"})
            print(client.protocol_version, result.structured_content["stdout"])


asyncio.run(main())
