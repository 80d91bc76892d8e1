import html
import re

PASSWORD = "the test's password"
APP = """
import http.server
from prices import label
class Shop(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        text = label(int(self.path[1:]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())
http.server.ThreadingHTTPServer(("127.0.0.1", 8080), Shop).serve_forever()
"""
PRICES = 'def label(cents):\n    return f"{cents / 100:.2f}"\n'
# It fails only for what is free, so the health check passes.
FAULTY_PRICES = 'def label(cents):\n    return f"{cents / 100:.2f}, {1000 // cents} for a tenner"\n'
# What a phone does with its passkey.
SIGN = """
const [challenge, origin] = process.argv.slice(1), crypto = require("node:crypto");
const seed = Buffer.from("302e020100300506032b657004220420" + "00".repeat(32), "hex");
const hash = (bytes) => crypto.createHash("sha256").update(bytes).digest();
const client = Buffer.from(JSON.stringify({ type: "webauthn.get", challenge, origin }));
const authenticator = Buffer.concat([hash(new URL(origin).hostname), Buffer.from([5, 0, 0, 0, 0])]);
const signature = crypto.sign(null, Buffer.concat([authenticator, hash(client)]), { key: seed, format: "der", type: "pkcs8" });
console.log([authenticator, client, signature].map((bytes) => bytes.toString("base64url")).join(" "));
"""


def as_owner(script):
    identity = "export EMAIL=owner@example.com GIT_AUTHOR_NAME=Owner GIT_COMMITTER_NAME=Owner"
    return production.succeed(f"runuser -u git -- bash -ec {shlex.quote(f'cd /var/lib/git; {identity}; {script}')}")


def commit(message, name, text):
    write = f"printf %s {shlex.quote(text)} >{name}"
    return as_owner(f"cd clone; {write}; git add -A; git commit -qm '{message}'; git rev-parse HEAD").strip()


def release():
    as_owner("git -C clone push -q origin HEAD:main")
    job = agent.finish("prod_job", agent.call("prod_deploy", project="shop"))
    production.succeed(f"mcp-sandbox-gate approve {job['job']}")
    assert agent.finish("prod_job", agent.call("prod_job", job=job["job"]))["status"] == "succeeded"


def found(pattern, text):
    match = re.search(pattern, text)
    assert match, (pattern, text)
    return match[1]


def work(command):
    return agent.sh(f"set -e; cd shop; {command}", "fix")


start_all()
sandbox.wait_for_unit("mcp-sandbox.service", timeout=240)
production.wait_for_open_port(22, timeout=240)
agent = Mcp(sandbox, "http://localhost:8750")
agent.sign_in(PASSWORD)
free = "curl -fsS http://127.0.0.1:8080/0"

with subtest("a release passes its health check, and the service starts to fail"):
    production.succeed("install -d -o git -g git /var/lib/git")
    as_owner("git init -q --bare -b main shop.git; git clone -q shop.git clone")
    commit("Add prices", "prices.py", PRICES)
    commit("Add the shop", "app.py", APP)
    release()
    assert production.succeed(free) == "0.00"
    commit("Add a readme", "README", "A shop")
    culprit = commit("Show what a tenner buys", "prices.py", FAULTY_PRICES)
    for number in range(3):
        commit("Polish the readme", "README", f"Shop {number}")
    release()
    production.fail(free)

with subtest("the agent finds the traceback, and what was live before"):
    log = agent.call("prod_logs", project="shop", match="Error", context=4, since="15m")["output"]
    assert "ZeroDivisionError" in log and "prices.py" in log, log
    status = agent.call("prod_status", project="shop")
    live = status["live_revision"]
    [before] = {job["revision"] for job in status["recent"]} - {live}

with subtest("it clones the private repository in a sandbox without network, and bisects from the live commit"):
    [repository] = agent.call("git_repositories")["repositories"]
    assert agent.call("sandbox_create", name="fix", repositories=[repository["name"]])["network"] == "none"
    agent.sh(f"git clone -q {repository['url']}", "fix")
    agent.call(
        "write_file", sandbox="fix", path="shop/test.py", content="import prices\nassert prices.label(0) == '0.00'\n"
    )
    bisected = work(f"git bisect start {live} {before}; git bisect run python3 -B test.py; git bisect reset")
    assert f"{culprit} is the first bad commit" in bisected, bisected

with subtest("it fixes, tests and pushes, but not to main"):
    edit = {"old": "    return", "new": '    if cents == 0:\n        return "0.00"\n    return'}
    agent.call("edit_file", sandbox="fix", path="shop/prices.py", edits=[edit])
    work("python3 -B test.py; git add -A; git commit -qm 'Mend the price of what is free'")
    refused = agent.run("git -C shop push origin main", "fix")
    assert refused["exit_code"] == 1 and "only these branches of shop be written: agent/*" in refused["stderr"], refused
    fix = work("git push -q origin HEAD:agent/free; git rev-parse HEAD")
    assert as_owner("git -C shop.git rev-parse agent/free main").split() == [fix, live]

with subtest("the owner's page shows the diff, and after approval the service answers"):
    phone = (
        "http.createServer((q, a) => q.on('data', d => fs.appendFileSync('/run/phone', d)).on('end', () => a.end()))"
    )
    sandbox.succeed(shlex.join(["systemd-run", "/etc/mcp-sandbox/tools/bin/node", "-e", phone + ".listen(9911)"]))
    sandbox.wait_for_open_port(9911, timeout=240)
    job = agent.finish("prod_job", agent.call("prod_deploy", project="shop", ref="agent/free"))
    assert job["status"] == "pending_approval", job
    sandbox.wait_until_succeeds(f"grep -F {job['approval_url']} /run/phone", timeout=120)
    production.fail(free)
    path = job["approval_url"].removeprefix(agent.url)
    session = found("set-cookie: ([^;]*)", agent.form("/admin/sign-in", {"password": PASSWORD}, "-i"))
    browser = ["-H", f"Cookie: {session}", "-H", f"Origin: {agent.url}"]
    page = agent.curl(path, *browser)
    text = html.unescape(re.sub("<[^>]*>", "", page))
    assert "+    if cents == 0:" in text and "Mend the price of what is free" in text, text
    challenge = found('value="approve" data-challenge="([^"]*)', page)
    signed = sandbox.succeed(shlex.join(["/etc/mcp-sandbox/tools/bin/node", "-e", SIGN, "--", challenge, agent.url]))
    assertion = dict(zip(["authenticator_data", "client_data", "signature"], signed.split(), strict=True))
    tap = {"token": found('name="token" value="([^"]*)', page), "decision": "approve", "credential": "cGhvbmU"}
    agent.form(path, tap | assertion, "--fail", *browser)
    job = agent.finish("prod_job", agent.call("prod_job", job=job["job"]))
    assert (job["status"], job["live_revision"], production.succeed(free)) == ("succeeded", fix, "0.00"), job

with subtest("the agent never had the key, and the trail has its push"):
    line = sandbox.succeed("sed -n 3p /etc/test/key").strip()
    sandbox.fail(f"grep -rF -- {shlex.quote(line)} /var/lib/mcp-sandbox /var/lib/mcp-sandbox-runner")
    agent.denied("cat /run/credentials/mcp-sandbox.service/git-key-shop", "No such file")
    agent.denied("cat /run/credentials/mcp-sandbox.service/notify-url", "No such file")
    agent.denied("ls /var/lib/mcp-sandbox/git", "No such file")
    assert fix in sandbox.succeed("mcp-sandbox audit tail --event git --grep agent/free")
    assert "ok    git shop: it can be read and written" in sandbox.succeed("mcp-sandbox doctor")

with subtest("a job keeps its right while the server restarts"):
    command = "echo waiting; until [ -e go ]; do sleep 0.5; done; git ls-remote git@production:shop.git agent/free"
    job = agent.call("run_command", command=command, wait_for="waiting")
    sandbox.succeed("systemctl restart mcp-sandbox.service")
    agent.call("write_file", path="go", content="")
    assert fix in agent.finish("read_job", job)["stdout"]
