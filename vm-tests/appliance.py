def wait_for_sandbox():
    sandbox.wait_for_unit("mcp-sandbox.service", timeout=240)
    sandbox.wait_for_open_port(443, timeout=240)


def wait_for_production():
    for port in [22, 8080, 9418]:
        production.wait_for_open_port(port, timeout=240)


def push(page, script=""):
    """Has the agent commit a page, and a deploy script that runs `script` first."""
    switch = 'ln -sfn "$1" /var/lib/site/current\nsystemctl restart site.service\n'
    agent.call("write_file", path="site/deploy.sh", content=f"{script}\n{switch}")
    change = f"echo {page} >index.html" if page else "rm index.html"
    commit = "git commit -qm Change"
    return agent.sh(
        f"cd site && {change} && git add -A && {commit} && git push -q origin HEAD:main && git rev-parse HEAD"
    )


def deploy():
    return agent.finish("prod_job", agent.job("prod_deploy", project="site"))


def served():
    return client.succeed("curl -fsS http://production:8080/").strip()


def with_key(program, arguments):
    options = "-i /etc/test/gateway-key -oUserKnownHostsFile=/etc/test/known_hosts -oBatchMode=yes"
    return client.execute(f"timeout 60 {program} {options} {arguments} 2>&1")


start_all()
wait_for_sandbox()
wait_for_production()
agent = Mcp(client, "https://acme.test", "--cacert /etc/test/ca.pem")

with subtest("a client signs in over TLS"):
    agent.sign_in("the test's password")
    address = client.succeed("ip -o address show scope global")
    source = json.loads(sandbox.succeed("mcp-sandbox audit tail --json --event consent"))["detail"]["source"]
    assert source.removesuffix("/64") in address, (source, address)

with subtest("the four core tools work"):
    agent.call("write_file", path="hello.py", content="open('answer', 'w').write(str(6 * 7))")
    assert agent.sh("python3 hello.py && extra-tool") == "extra"
    assert agent.call("read_file", path="answer") == "42"
    assert "file\t2\tanswer" in agent.call("list_directory")

with subtest("a request larger than nginx's default limit passes"):
    call = '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"write_file","arguments":{"path":"big","content":"%s"}}}'
    client.succeed(f"printf '{call}' $(head -c 11000000 /dev/zero | tr '\\0' x) >/tmp/big")
    assert "Wrote 11000000 bytes" in agent.curl(
        "/mcp", "--oauth2-bearer", agent.tokens["access_token"], "--json", "@/tmp/big"
    )

with subtest("the agent's shell reads no secret"):
    pid = sandbox.succeed("systemctl show -P MainPID mcp-sandbox").strip()
    credentials = "/run/credentials/mcp-sandbox.service"
    for path in [
        "/var/lib/mcp-sandbox/state.db",
        "/etc/test/password",
        f"{credentials}/gateway-prod",
        f"{credentials}/github-owner+repo",
        f"/proc/{pid}/environ",
        f"/proc/{pid}/mem",
    ]:
        sandbox.succeed(f"test -e {path}")
        agent.denied(f"head -c 1 {path}", "cannot open")
        agent.refuses("Cannot read", "read_file", path=path)
    agent.denied("echo >>/etc/mcp-sandbox/config.toml", "config.toml")
    agent.denied(f"kill {pid}", "No such process")
    for socket in ["runner", "proxy"]:
        agent.denied(
            f"python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"/run/mcp-sandbox-{socket}.sock\")'",
            "No such file",
        )

with subtest("the agent's shell reaches the host's loopback, its own address and the other guest only as listed"):
    sandbox.succeed("ip address add 169.254.169.254/32 dev lo")
    sandbox.succeed("systemd-run /etc/mcp-sandbox/tools/bin/python3 -m http.server 8001 --directory /etc/test")
    sandbox.succeed("systemd-run /etc/mcp-sandbox/tools/bin/python3 -m http.server 8002 --directory /etc/test")
    for port in [8001, 8002]:
        sandbox.wait_for_open_port(port)
    refused = ["localhost:8001", "localhost:8750", "acme.test:443", "169.254.169.254:8001", "production:22"]
    for host, port in (each.split(":") for each in [*refused, "production:8080"]):
        sandbox.succeed(f"exec 3<>/dev/tcp/{host}/{port}")
        job = agent.run(f"exec 3<>/dev/tcp/{host}/{port}")
        assert job["exit_code"] == 1 and "Connection refused" in job["stderr"], job
        assert f"{host}:{port}" in job["note"] and "sandboxes.private_hosts" in job["note"], job
    assert "BEGIN CERTIFICATE" in agent.sh("curl -fsS localhost:8002/ca.pem")
    agent.sh("git ls-remote git://production/site.git")

with subtest("the agent cannot take the port, even while the server is stopped"):
    sandbox.succeed("systemctl stop mcp-sandbox.service")
    bind = "import socket; socket.create_server(('127.0.0.1', 8750), reuse_port=True)"
    assert "already in use" in sandbox.fail(
        f'runuser -u mcp-agent -- /etc/mcp-sandbox/tools/bin/python3 -c "{bind}" 2>&1'
    )
    assert agent.sh("echo started by its socket") == "started by its socket"

with subtest("the owner's template has its packages, and its preview is served through the proxy"):
    agent.call("sandbox_create", name="own", template="own")
    agent.call("run_command", sandbox="own", command="template-tool >page; python3 -m http.server", wait_for="Serving")
    url = agent.call("share", sandbox="own", port=8000)["url"]
    # The test certificate has no wildcard.
    assert client.succeed(f"curl -fsSk --connect-to ::acme.test: {url}page") == "from the template\n"
    assert "class Mcp" in agent.call("read_file", sandbox="own", path="client.py")

with subtest("large headers pass the proxy both ways"):
    server = """
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.send_header("Set-Cookie", self.headers["Cookie"])
        self.end_headers()
http.server.test(Handler, port=8001, bind="127.0.0.1")
"""
    agent.call("run_command", sandbox="own", command="python3", stdin=server, wait_for="Serving")
    url, cookie = agent.call("share", sandbox="own", port=8001)["url"], "large=" + "x" * 12_000
    assert cookie in client.succeed(f"curl -fsSik --connect-to ::acme.test: -H 'Cookie: {cookie}' {url}")

with subtest("an unattended gateway's deploy asks for no person"):
    tools = {tool["name"]: tool for tool in agent.request("tools/list")["tools"]}
    assert "requiresUserInteraction" not in json.dumps(tools["prod_deploy"]), tools["prod_deploy"]

with subtest("a deploy changes what the service on production answers"):
    agent.sh("git clone -q git://production/site.git")
    commit = push("first")
    job = deploy()
    assert (job["status"], job["live_revision"], served()) == ("succeeded", commit, "first"), job
    status = agent.call("prod_status", project="site")
    assert (status["state"], status["live_revision"]) == ("active", commit), status
    assert "GET /index.html" in agent.call("prod_logs", project="site")["output"]
    assert agent.call("prod_action_whoami")["output"] == "gate-whoami\n"

with subtest("deployed code runs as its project, and can touch neither the gate nor another project"):
    connect = "python3 -c 'import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])'"
    attempts = [
        "ls /var/lib/mcp-sandbox-gate/ledgers",
        "touch /var/lib/mcp-sandbox-gate/x",
        f"{connect} /run/mcp-sandbox-gate-project-billing.sock",
        f"{connect} /run/mcp-sandbox-gate-journal.sock",
        "systemctl --no-ask-password restart billing.service",
        "systemctl --no-ask-password stop site.service",
        "journalctl --quiet --unit sshd | grep .",
        "/run/current-system/sw/bin/mcp-sandbox-gate pending",
    ]
    good = push(
        "second",
        "id -un\n" + "\n".join(f"({attempt}) >/dev/null 2>&1 && echo ALLOWED || echo refused" for attempt in attempts),
    )
    job = deploy()
    assert job["output"].splitlines()[1 : len(attempts) + 2] == ["site"] + ["refused"] * len(attempts), job
    assert served() == "second"

with subtest("a deploy has the project's secret, and neither its output nor the journal shows it"):
    ask = "curl -s http://127.0.0.1:8080/$TOKEN >/dev/null"
    good = push("second", f'echo "it is $TOKEN"; echo "$TOKEN" >/var/lib/site/copy; {ask}')
    assert "it is [redacted]" in deploy()["output"]
    assert production.succeed("cat /var/lib/site/copy") == "the-sites-secret\n"
    assert agent.call("prod_read_file", project="site", path="copy")["output"] == "[redacted]\n"
    assert "GET /[redacted]" in agent.call("prod_logs", project="site", match=" 404 ", since="1h")["output"]
    production.fail("runuser -u mcp-gate -- cat /etc/test/site.env")

with subtest("a deploy that fails its health check is rolled back"):
    push(None)
    job = deploy()
    assert (job["status"], job["live_revision"], served()) == ("rolled_back", good, "second"), job
    assert '"GET /index.html HTTP/1.1" 404' in job["output"], job

with subtest("a deploy outlives its login, although logind kills what other users leave behind"):
    assert "true" in production.succeed(
        "busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager KillUserProcesses"
    )
    good = push("second", "touch /var/lib/site/held; until [ -e /var/lib/site/released ]; do sleep 0.5; done")
    job = json.loads(with_key("ssh", "mcp-gate@production deploy project=site wait_seconds=0")[1])
    production.wait_for_file("/var/lib/site/held", timeout=120)
    scope = production.succeed("grep -o 'session-.*[.]scope' /proc/$(pgrep -of 'gate.* ru[n] ')/cgroup").strip()
    session = scope.removeprefix("session-").removesuffix(".scope")
    production.wait_until_succeeds(f"loginctl show-session {session} -P State | grep closing", timeout=60)
    production.succeed("touch /var/lib/site/released; sync")
    job = agent.finish("prod_job", job)
    assert (job["status"], job["live_revision"]) == ("succeeded", good), job

with subtest("the key gives no shell, forwarding, sftp, unlisted action or other unit's log"):
    account = "mcp-gate@production"
    assert with_key("ssh", f"{account} status project=site")[0] == 0
    for command in ["id", "'status; id'", "reboot", "logs project=sshd", "logs project=site unit=sshd"]:
        code, printed = with_key("ssh", f"{account} {command}")
        assert code == 77, (command, code, printed)
    assert '"protocol":2' in with_key("ssh", f"-T {account} <<<id")[1]
    assert "PTY allocation request failed" in with_key("ssh", f"-tt {account} </dev/null")[1]
    assert "administratively prohibited" in with_key("ssh", f"-W 127.0.0.1:8080 {account} </dev/null")[1]
    assert "forwarding failed" in with_key("ssh", f"-N -oExitOnForwardFailure=yes -R 9000:127.0.0.1:22 {account}")[1]
    assert with_key("sftp", f"-b - {account} <<<ls")[0] != 0

with subtest("the key's line and the account each force the command"):
    line = production.succeed("cat /etc/ssh/authorized_keys.d/mcp-gate")
    assert line.startswith('restrict,command="/nix/store/'), line
    production.succeed(
        'cp /etc/ssh/authorized_keys.d/mcp-gate /tmp/line && sed -i \'s/^restrict,command="[^"]*" //\' /etc/ssh/authorized_keys.d/mcp-gate'
    )
    assert with_key("ssh", f"{account} id")[0] == 77
    production.succeed("cat /tmp/line >/etc/ssh/authorized_keys.d/mcp-gate")

with subtest("the gate's account has no right of its own, and production has no server"):
    production.fail("runuser -u mcp-gate -- systemctl --no-ask-password restart site.service")
    production.fail("runuser -u mcp-gate -- journalctl --quiet --unit sshd | grep .")
    production.fail("command -v mcp-sandbox")

with subtest("a protected project waits for root's approval"):
    job = agent.call("prod_deploy", project="billing", ref="v1")
    assert (job["status"], job["approval_url"]) == (
        "pending_approval",
        f"https://acme.test/admin/approve/prod/{job['job']}",
    ), job
    assert with_key("ssh", f"{account} approve {job['job']}")[0] == 77
    for user in ["mcp-gate", "site"]:
        assert "only root" in production.fail(f"runuser -u {user} -- mcp-sandbox-gate approve {job['job']} 2>&1")
    production.fail("test -e /var/lib/billing/v1")
    assert job["job"] in production.succeed("mcp-sandbox-gate pending")
    production.succeed(f"mcp-sandbox-gate approve {job['job']}")
    assert agent.finish("prod_job", agent.call("prod_job", job=job["job"]))["status"] == "succeeded"
    assert (
        production.succeed("stat -c %U /var/lib/billing/v1; find /var/lib/mcp-sandbox-gate ! -user mcp-gate")
        == "billing\n"
    )

with subtest("production's journal has every request, refusals too"):
    journal = production.succeed("journalctl --identifier mcp-sandbox-gate _UID=$(id -u mcp-gate)")
    for text in [
        "deploy project=site",
        ": reboot",
        "refused `reboot` is not an action",
        "approve by root",
        "rolled_back",
    ]:
        assert text in journal, text

with subtest("doctor passes, but for GitHub, which these machines do not have"):
    lines = sandbox.fail("SSL_CERT_FILE=/etc/test/ca.pem mcp-sandbox doctor").splitlines()
    not_ok = [line for line in lines if not line.startswith("ok")]
    assert (len(lines), len(not_ok)) == (21, 2), lines
    git, github = not_ok
    assert "git owner/repo: The server's request to 127.0.0.1 for owner/repo failed: fatal: unable to" in git, git
    assert "github owner/repo: GitHub cannot be reached" in github, github

with subtest("tokens survive a reboot, and a deploy that a power cut broke off says so"):
    push("third", "touch /var/lib/site/began; sleep 600")
    code, printed = with_key("ssh", f"{account} deploy project=site wait_seconds=0")
    production.wait_for_file("/var/lib/site/began")
    production.crash()
    sandbox.shutdown()
    production.start()
    sandbox.start()
    wait_for_sandbox()
    wait_for_production()
    assert agent.call("read_file", path="answer") == "42"
    assert agent.call("read_file", sandbox="own", path="page") == "from the template\n"
    agent.get_tokens(grant_type="refresh_token", refresh_token=agent.tokens["refresh_token"])
    job = agent.job("prod_job", job=json.loads(printed)["job"])
    assert (job["status"], job["live_revision"]) == ("interrupted", None), job
    job = agent.finish("prod_job", agent.call("prod_rollback", project="site"))
    assert (job["status"], job["live_revision"], served()) == ("succeeded", good, "second"), job
    sandbox.succeed("mcp-sandbox audit verify")
