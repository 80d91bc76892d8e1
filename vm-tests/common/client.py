# An MCP client made of curl. It goes in front of each test's script.
import base64
import hashlib
import json
import shlex
import urllib.parse


class Mcp:
    def __init__(self, host, url, options=""):
        self.host, self.url, self.options = host, url, options
        self.tokens = {}

    def curl(self, path, *arguments):
        return self.host.succeed(f"curl -sS {self.options} {shlex.join([*arguments, self.url + path])}")

    def form(self, path, fields, *arguments):
        return self.curl(path, "-d", urllib.parse.urlencode(fields, doseq=True), *arguments)

    def sign_in(self, password):
        challenge = self.curl("/mcp", "-i", "-X", "POST")
        assert f'resource_metadata="{self.url}/.well-known/oauth-protected-resource/mcp"' in challenge, challenge
        resource = json.loads(self.curl("/.well-known/oauth-protected-resource/mcp"))
        server = json.loads(self.curl("/.well-known/oauth-authorization-server"))
        assert resource["authorization_servers"] == [server["issuer"]] == [self.url]

        callback, verifier = "https://claude.ai/api/mcp/auth_callback", "v" * 43
        metadata = json.dumps({"redirect_uris": [callback], "token_endpoint_auth_method": "none"})
        self.client_id = json.loads(self.curl("/register", "--json", metadata))["client_id"]
        digest = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
        request = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": callback,
            "resource": resource["resource"],
            "code_challenge": digest,
            "code_challenge_method": "S256",
            # The longest that the server takes. It comes back in a header.
            "state": "s" * 4096,
        }
        assert "Admin password" in self.curl("/authorize?" + urllib.parse.urlencode(request))
        consent = request | {"password": password, "grant": resource["scopes_supported"]}
        back = self.form("/authorize", consent, "-H", f"Origin: {self.url}", "-w", "%{redirect_url}")
        code = urllib.parse.parse_qs(urllib.parse.urlsplit(back).query)["code"][0]
        self.get_tokens(grant_type="authorization_code", code=code, code_verifier=verifier)

    def get_tokens(self, **fields):
        self.tokens = json.loads(self.form("/token", fields | {"client_id": self.client_id}))
        assert "access_token" in self.tokens, self.tokens

    def request(self, method, **params):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        reply = self.curl("/mcp", "--oauth2-bearer", self.tokens["access_token"], "--json", json.dumps(call))
        return json.loads(reply)["result"]

    def result(self, tool, **arguments):
        return self.request("tools/call", name=tool, arguments=arguments)

    def call(self, tool, **arguments):
        result = self.result(tool, **arguments)
        assert not result["isError"], result
        return result.get("structuredContent") or result["content"][0]["text"]

    def job(self, tool, **arguments):
        """A job's state, even if the job has failed."""
        result = self.result(tool, **arguments)
        assert "structuredContent" in result, result
        return result["structuredContent"]

    def refuses(self, reason, tool, **arguments):
        result = self.result(tool, **arguments)
        assert result["isError"] and reason in result["content"][0]["text"], result

    def finish(self, reader, job):
        """Follows a job until it is no longer running."""
        for _ in range(6):
            if job["status"] != "running":
                return job
            job = self.job(reader, job=job["job"])
        raise AssertionError(job)

    def run(self, command, sandbox=None):
        return self.finish("read_job", self.call("run_command", command=command, sandbox=sandbox))

    def sh(self, command, sandbox=None):
        job = self.run(command, sandbox)
        assert job["exit_code"] == 0, job
        return job["stdout"].strip()

    def denied(self, command, reason="Permission denied"):
        job = self.run(command)
        assert job["exit_code"] != 0 and reason in job["stderr"], job
