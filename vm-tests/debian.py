# Follows docs/production-setup.md in a plain Debian guest. The other guest is the sandbox host and the git host.
import re
from pathlib import Path

MANUAL = Path("/mnt/project/docs/production-setup.md").read_text()
_install, configure, make_key, add_service, check, approve, restore = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
SECRET = "sk_live_example"
DROP_IN = "/etc/ssh/sshd_config.d/mcp-sandbox-gate.conf"
APP = """
import http.server, os, sqlite3
print("paying with", os.environ["PAYMENT_KEY"])
class Shop(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = sqlite3.connect("shop.db").execute("SELECT name FROM products").fetchone()[0]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"VERSION {name}".encode())
http.server.ThreadingHTTPServer(("127.0.0.1", 8080), Shop).serve_forever()
"""


def follow(step):
    return production.succeed(f"bash -ec {shlex.quote(step)} 2>&1", timeout=300)


def push(version, migration):
    files = {"app.py": APP.replace("VERSION", version), f"migrations/{version}.sql": migration}
    writes = "; ".join(f"printf %s {shlex.quote(text)} >{name}" for name, text in files.items())
    commit = "git -c user.name=me -c user.email=me@example.com commit -qm 'Fix typo'"
    script = f"cd ~/clone; mkdir -p migrations; {writes}; git add -A; {commit}; git push -q origin HEAD:main; git rev-parse HEAD"
    return sandbox.succeed(f"runuser -u git -- bash -ec {shlex.quote(script)}").strip()


def approved(tool):
    """Returns what root was shown, and the finished job."""
    job = agent.finish("prod_job", agent.call(tool, project="shop"))
    assert job["status"] == "pending_approval", job
    shown = follow(approve.replace("ID", job["job"]))
    return shown, agent.finish("prod_job", agent.job("prod_job", job=job["job"]))


def served():
    return production.succeed("curl -fsS http://127.0.0.1:8080/")


start_all()
for machine in [production, sandbox]:
    machine.wait_for_open_port(22, timeout=240)
# These guests have no network for step 1. They have its packages, and get the programs as they were built.
production.succeed("install /rig/programs/mcp-sandbox-gate /usr/local/bin")
sandbox.succeed(
    "install /rig/programs/mcp-sandbox /usr/local/bin",
    "useradd --create-home --password '*' git",
    "runuser -u git -- sh -ec 'cd; mkdir .ssh; git init -q --bare -b main me/shop.git; git clone -q me/shop.git clone'",
    "mkdir /etc/mcp-sandbox; echo 'a long password' >/etc/mcp-sandbox/password; chmod 600 /etc/mcp-sandbox/password",
    """printf '%s\\n' 'state_dir = "/var/lib/mcp-sandbox"' 'workspace = "/srv/workspace"' 'admin_password_file = "password"' \
       'sandboxes.max = 0' >/etc/mcp-sandbox/config.toml""",
)
server = "mcp-sandbox --config /etc/mcp-sandbox/config.toml"
key = sandbox.succeed(f"{server} gateway key").strip()
first = push("one", "CREATE TABLE products (name); INSERT INTO products VALUES ('tea')")
configure = configure.replace("ssh-ed25519 AAAA...", key)
snapshot = "find /etc /var/lib/mcp-sandbox-gate* -type f -printf '%p %T@ ' 2>/dev/null | sha256sum || true"

with subtest("a dry run shows each change, and makes none"):
    follow(configure.rsplit("mcp-sandbox-gate setup", 1)[0])
    before = production.succeed(snapshot)
    plan = production.succeed(f"mcp-sandbox-gate setup --dry-run --key '{key}'")
    for part in ["would run useradd", f"would write {DROP_IN}", "LoadCredential", "polkit.addRule", "[gateways.prod]"]:
        assert part in plan, plan
    assert production.succeed(snapshot) == before

with subtest("setup leaves sshd alone if that is broken, or would not go by the drop-in"):
    production.succeed("cp /etc/ssh/sshd_config /tmp/stock; echo Nonsense >>/etc/ssh/sshd_config")
    assert "rejects its configuration as it is" in production.fail("mcp-sandbox-gate setup 2>&1")
    production.fail("id mcp-gate")
    production.succeed("grep -v ^Include /tmp/stock >/etc/ssh/sshd_config")
    assert "Make `Include" in production.fail(f"mcp-sandbox-gate setup --key '{key}' 2>&1")
    production.succeed(f"test ! -e {DROP_IN}", "test ! -e /etc/ssh/mcp-gate.keys", "cp /tmp/stock /etc/ssh/sshd_config")

with subtest("setup is safe to repeat, and binds no other account"):
    printed = follow(configure)
    assert "warning" not in printed, printed
    before = production.succeed(snapshot)
    assert "Nothing needed to change" in production.succeed(f"mcp-sandbox-gate setup --key '{key}'")
    assert production.succeed(snapshot) == before
    assert "forcecommand none" in production.succeed("sshd -T -C user=root,host=a,addr=127.0.0.1")

with subtest("check --live names all that is still missing"):
    found = production.fail(check)
    for part in [
        "The fetch failed",
        "cannot start /usr/local/bin/deploy-shop",
        "shop.env does not exist",
        "has no shop.service",
    ]:
        assert part in found, found

with subtest("the manual's steps lead to a first deploy"):
    deploy_key = follow(make_key).splitlines()[-1]
    sandbox.succeed(f"echo {deploy_key} | runuser -u git -- tee /home/git/.ssh/authorized_keys")
    follow(add_service)
    assert Path("/mnt/project/docs/examples/deploy-shop").read_text() in add_service
    assert [line.split()[0] for line in follow(check).splitlines()[1:]] == ["ok", "ok"]
    block = printed[printed.index("[gateways.prod]") :]
    sandbox.succeed(f"printf %s {shlex.quote(block)} >>/etc/mcp-sandbox/config.toml", f"systemd-run {server} serve")
    sandbox.wait_until_succeeds("curl -fsS http://127.0.0.1:8750/health", timeout=120)
    assert "ok    gateway prod, shop: Its commands run as shop" in sandbox.succeed(f"{server} doctor")
    agent = Mcp(sandbox, "http://127.0.0.1:8750")
    agent.sign_in("a long password")
    _, job = approved("prod_deploy")
    assert (job["status"], job["live_revision"], served()) == ("succeeded", first, "one tea"), job

with subtest("the secret is the project's alone, and is masked in the journal"):
    log = agent.call("prod_logs", project="shop", match="paying", since="1h")["output"]
    assert log.endswith("paying with [redacted]\n"), log
    assert agent.call("prod_logs", project="shop", match=SECRET[:5])["output"] == ""
    for user in ["mcp-gate", "shop"]:
        production.fail(f"runuser -u {user} -- cat /etc/mcp-sandbox/shop.env")
    production.fail(f"grep -r {SECRET} /var/lib/mcp-sandbox-gate")

with subtest("the owner sees a dropped table, the reply has the traceback, and only the backup undoes it"):
    push("two", "DROP TABLE products")
    production.succeed("echo 'health_timeout_seconds = 10' >>/etc/mcp-sandbox/gate.toml")
    shown, job = approved("prod_deploy")
    assert "+DROP TABLE products" in shown, shown
    assert (job["status"], job["live_revision"]) == ("rollback_failed", first), job
    assert "no such table: products" in job["output"] and SECRET not in job["output"], job
    follow(restore)
    production.wait_for_open_port(8080, timeout=60)
    assert served() == "one tea"

with subtest("under systemd too, nothing outlives a deploy whose helper is killed"):
    stubborn = "(trap '' TERM; touch /var/lib/shop/began; exec sleep 7777) & wait"
    production.succeed(f"""sed -i "2a [ -e /var/lib/shop/began ] || {{ {stubborn}; }}" /usr/local/bin/deploy-shop""")
    production.succeed("sed -i 's/^health_timeout_seconds.*//' /etc/mcp-sandbox/gate.toml")
    push("three", "SELECT 1")
    job = agent.finish("prod_job", agent.call("prod_deploy", project="shop"))
    production.succeed(f"mcp-sandbox-gate approve {job['job']}")
    production.wait_for_file("/var/lib/shop/began", timeout=120)
    production.succeed("systemctl kill --kill-whom=main --signal=KILL 'mcp-sandbox-gate-project-shop@*'")
    job = agent.finish("prod_job", agent.job("prod_job", job=job["job"]))
    assert (job["status"], job["live_revision"], served()) == ("rolled_back", first, "one tea"), job
    production.fail("pgrep -fx 'sleep 7777'")

with subtest("a file that the project's user cannot read is named, with its cure"):
    production.succeed("chown :mcp-gate /etc/mcp-sandbox/gate.toml; chmod 640 /etc/mcp-sandbox/gate.toml")
    assert "the user shop cannot read /etc/mcp-sandbox/gate.toml" in sandbox.fail(f"{server} doctor")
    production.succeed("chmod 644 /etc/mcp-sandbox/gate.toml")

with subtest("a project without a user gets one from setup, and is told of its background process"):
    project = """
[projects.tool]
refs = ["v1"]
deploy = ["sh", "-c", "id -un; ! ls /var/lib/mcp-sandbox-gate/ledgers/shop/* || exit 1; sleep 7778 &"]
[projects.daemon]
refs = ["v1"]
deploy = ["sh", "-c", "sleep 7779 & until grep -q elsewhere /proc/$!/cgroup; do sleep 0.2; done"]
"""
    production.succeed(f"printf %s {shlex.quote(project)} >>/etc/mcp-sandbox/gate.toml")
    deploy = "SSH_ORIGINAL_COMMAND='deploy project=tool wait_seconds=100' runuser -u mcp-gate -- /usr/local/bin/mcp-sandbox-gate"
    assert "must run `mcp-sandbox-gate setup`" in production.fail(deploy)
    production.succeed("mcp-sandbox-gate setup")
    job = json.loads(production.succeed(deploy))
    assert job["status"] == "succeeded" and "gate-tool" in job["output"], job
    assert "in the background, which were ended" in job["message"] and "sleep" in job["message"], job
    production.wait_until_fails("pgrep -fx 'sleep 7778'", timeout=60)

with subtest("a process that has left the helper's unit outlives a deploy that succeeds"):
    move = "until pgrep -fx 'sleep 7779' >/run/daemon; do sleep 0.2; done; cat /run/daemon >/sys/fs/cgroup/elsewhere/cgroup.procs"
    production.succeed(f"mkdir /sys/fs/cgroup/elsewhere; systemd-run timeout 200 sh -c {shlex.quote(move)}")
    job = json.loads(production.succeed(deploy.replace("project=tool", "project=daemon")))
    assert job["status"] == "succeeded" and "were ended" not in job.get("message", ""), job
    production.succeed("pkill -fx 'sleep 7779'")

with subtest("a project that is removed loses its helper and its right"):
    production.succeed(": >/etc/mcp-sandbox/gate.toml; mcp-sandbox-gate setup")
    production.fail("ls /etc/systemd/system /etc/polkit-1/rules.d /run | grep mcp-sandbox-gate")
