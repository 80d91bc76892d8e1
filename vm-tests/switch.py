def switch(specialisation=None):
    system = "/run/booted-system" + (f"/specialisation/{specialisation}" if specialisation else "")
    return sandbox.succeed(f"{system}/bin/switch-to-configuration test 2>&1", timeout=300)


def invocation(unit):
    return sandbox.succeed(f"systemctl show -P InvocationID {unit}")


def listeners():
    return sandbox.succeed("ss -Hltnp 'sport >= 8750 and sport <= 8770'")


def start_job(signal, where=None):
    command = f"echo before; until [ -e {signal} ]; do sleep 0.5; done; echo after"
    return agent.call("run_command", command=command, wait_for="before", sandbox=where)


def end_job(job, signal, where=None):
    agent.run(f"touch {signal}", where)
    job = agent.finish("read_job", job)
    assert (job["exit_code"], job["stdout"]) == (0, "before\nafter\n"), job


sandbox.wait_for_unit("mcp-sandbox.service", timeout=240)
sandbox.wait_for_unit("multi-user.target", timeout=240)
agent = Mcp(sandbox, "http://127.0.0.1:8750")
agent.sign_in(sandbox.succeed("cat /var/lib/mcp-sandbox/initial-admin-password").strip())

with subtest("a new server takes over the running runner and its jobs, and the port is never let go"):
    agent.call("sandbox_create", name="a")
    jobs = {where: start_job("upgraded", where) for where in [None, "a"]}
    kept = ["mcp-sandbox-runner.service", "mcp-sandbox.socket"]
    before = [invocation(unit) for unit in kept]
    printed = switch("upgraded")
    assert "NOT restarting the following changed units: mcp-sandbox-runner.service" in printed, printed
    sandbox.succeed("ps -ww -o args= -p $(systemctl show -P MainPID mcp-sandbox) | grep mcp-sandbox-next")
    assert [invocation(unit) for unit in kept] == before
    for where, job in jobs.items():
        end_job(job, "upgraded", where)
    assert agent.sh("new-tool") == "new"

with subtest("a new address is held by systemd, and jobs run on"):
    job = start_job("moved")
    switch("moved")
    held = listeners()
    assert len(held.splitlines()) == 1 and "127.0.0.1:8760" in held and '("systemd",pid=1,' in held, held
    agent.url = "http://127.0.0.1:8760"
    end_job(job, "moved")

with subtest("a server whose socket has gone stale names the cure, and binds no port itself"):
    override = "/run/systemd/system/mcp-sandbox.socket.d"
    sandbox.succeed(f"mkdir -p {override}")
    sandbox.succeed(f"printf '[Socket]\\nListenStream=\\nListenStream=127.0.0.1:8770\\n' >{override}/port.conf")
    sandbox.succeed("systemctl daemon-reload")
    sandbox.fail("systemctl restart mcp-sandbox.service")
    sandbox.wait_until_succeeds(
        "journalctl -u mcp-sandbox | grep 'run: systemctl restart mcp-sandbox.socket'", timeout=30
    )
    assert listeners() == ""
    sandbox.succeed("systemctl restart mcp-sandbox.socket")
    agent.url = "http://127.0.0.1:8770"
    assert agent.sh("echo mended") == "mended"
    sandbox.succeed(f"rm -r {override}")

with subtest("a switch from a release with another protocol replaces its runner, with no manual step"):
    # That release's unit, with a runner that answers nothing which this server says.
    override = "/run/systemd/system/mcp-sandbox-runner.service.d"
    earlier = "[Service]\nType=exec\nWatchdogSec=0\nEnvironment=\nExecStart=\nExecStart=/etc/mcp-sandbox/tools/bin/sleep 800\n"
    sandbox.succeed(f"mkdir -p {override} && printf %s {shlex.quote(earlier)} >{override}/earlier.conf")
    sandbox.succeed("systemctl daemon-reload && systemctl restart mcp-sandbox-runner && pgrep -f 'sleep 80[0]'")
    sandbox.succeed(f"rm -r {override}")
    switch()
    agent.url = "http://127.0.0.1:8750"
    assert agent.sh("ls moved") == "moved"
    sandbox.fail("pgrep -f 'sleep 80[0]'")
    assert sandbox.succeed("journalctl -u mcp-sandbox | grep -c 'Restarting the runner'") == "1\n"
