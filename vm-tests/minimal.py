sandbox.wait_for_unit("mcp-sandbox.service", timeout=240)
agent = Mcp(sandbox, "http://127.0.0.1:8750")

with subtest("enable = true alone gives a server on loopback, with a password that root can read"):
    password = sandbox.succeed("cat /var/lib/mcp-sandbox/initial-admin-password").strip()
    agent.sign_in(password)
    assert agent.sh("id -un; pwd") == "agent\n/var/lib/mcp-sandbox-workspace"
    assert sandbox.succeed("ss -Hltn 'sport = 8750'").split()[3] == "127.0.0.1:8750"
    agent.denied("cat /var/lib/mcp-sandbox/initial-admin-password", "No such file")

with subtest("the log goes to the journal, without the password"):
    sandbox.succeed("journalctl -u mcp-sandbox _TRANSPORT=journal PRIORITY=5 | grep 'listening on'")
    assert password not in sandbox.succeed("journalctl")

with subtest("the server's unit is locked down"):
    print(sandbox.succeed("systemd-analyze security --threshold=15 mcp-sandbox.service | tail -n 1"))

with subtest("the agent has its tools, and only the module's environment"):
    agent.sh("git --version && curl --version && jq -n 1 && rg --version && node -e 0 && python3 -m pip --version")
    path, loader = agent.sh('echo "$PATH $NIX_LD"').split()
    assert "/usr/bin" not in path and loader.endswith("ld.so")
    assert agent.sh("env | grep -cE '^(LISTEN_|NOTIFY_|WATCHDOG_|CREDENTIALS_)' || true") == "0"

with subtest("pip installs into the agent's home, by each of its names"):
    files = {
        "tiny.py": "def main(): print('installed')",
        "tiny-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
        "tiny-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "tiny-1.dist-info/entry_points.txt": "[console_scripts]\ntiny = tiny:main\n",
        "tiny-1.dist-info/RECORD": "",
    }
    for name, content in files.items():
        agent.call("write_file", path=f"wheel/{name}", content=content)
    agent.sh("cd wheel && zip -qr ../tiny-1-py3-none-any.whl .")
    assert agent.sh("pip install -q --no-index tiny-1-py3-none-any.whl && tiny") == "installed"
    agent.sh("pip3 uninstall -qy tiny && ! command -v tiny")

with subtest("only Python gets the libraries that wheels expect, in a virtual environment too"):
    show = "-c 'import os; print(os.environ[\"LD_LIBRARY_PATH\"])'"
    found = agent.sh(
        f"echo ${{LD_LIBRARY_PATH-unset}}; python3 {show}; python3 -m venv --without-pip v; v/bin/python {show}"
    )
    assert found.split() == ["unset", "/etc/mcp-sandbox/libraries/lib", "/etc/mcp-sandbox/libraries/lib"], found

with subtest("root's commands work beside the server, and leave it its files"):
    sandbox.succeed("mcp-sandbox doctor >&2")
    sandbox.succeed("mcp-sandbox gateway key && echo 'another password' | mcp-sandbox password set")
    assert sandbox.succeed("find /var/lib/mcp-sandbox ! -user mcp-sandbox -o -name 'initial-*'") == ""
    agent.sign_in("another password")

with subtest("a job outlives a restart of the server"):
    job = agent.call(
        "run_command", command="echo before; until [ -e go ]; do sleep 0.2; done; echo after", wait_for="before"
    )
    sandbox.succeed("systemctl restart mcp-sandbox")
    sandbox.succeed("systemctl kill --signal=KILL mcp-sandbox")
    agent.sh("touch go")
    job = agent.finish("read_job", job)
    assert (job["exit_code"], job["stdout"]) == (0, "before\nafter\n"), job

with subtest("the agent cannot kill its worker, and the next call works after the runner is killed or stopped"):
    assert agent.run("kill -KILL $PPID; kill -STOP $PPID; echo $PPID")["stdout"] == "1\n"
    # A guest that is not NixOS lacks it, and the next worker shows it.
    sandbox.succeed("mkdir -p /nix/var/nix/daemon-socket")
    for signal in ["KILL", "STOP"]:
        agent.call("run_command", command="sleep 600", wait_seconds=0)
        sandbox.succeed(f"systemctl kill --kill-whom=main --signal={signal} mcp-sandbox-runner")
        sandbox.wait_until_fails("pgrep -x -f 'sleep 600'", timeout=60)
        assert agent.sh("echo ok") == "ok", signal

with subtest("a memory hog ends alone, with the reason"):
    server = sandbox.succeed("systemctl show -P MainPID mcp-sandbox")
    bystander = agent.call("run_command", command="sleep 700", wait_seconds=0)
    hog = agent.run("python3 -c 'kept = [bytearray(b\"x\") * 50_000_000 for _ in range(60)]'")
    assert (hog["status"], hog["reason"]) == ("killed", "memory"), hog
    assert agent.call("read_job", job=bystander["job"], wait_seconds=0)["status"] == "running"
    assert sandbox.succeed("systemctl show -P MainPID mcp-sandbox") == server

with subtest("the agent cannot lift its limits"):
    group = "/sys/fs/cgroup/system.slice/mcp-sandbox-runner.service"
    assert agent.sh(f"cat {group}/pids.max; ulimit -Hu").split() == ["4096", "2048"]
    for file in ["pids.max", "memory.max", "cgroup.procs"]:
        agent.denied(f"echo max >{group}/{file}", "Read-only file system")

with subtest("the runner has given up the capabilities with which it mapped the users"):
    status = sandbox.succeed("grep ^Cap /proc/$(systemctl show -P MainPID mcp-sandbox-runner)/status")
    assert [line.split()[0] for line in status.splitlines() if int(line.split()[1], 16)] == ["CapBnd:"], status

with subtest("a job that hides from debuggers can still be stopped"):
    job = agent.run("ssh-agent >/dev/null")
    assert agent.call("read_job", job=job["job"])["background"][0]["command"] == "ssh-agent"
    agent.call("control_job", job=job["job"], signal="TERM")
    sandbox.fail("pgrep ssh-agent")

with subtest("a sandbox runs bash, and sees neither the workspace nor the runner's socket"):
    assert "unenforced_limits" not in agent.call("sandbox_create", name="a", size="small")
    seen = agent.run("bash -c ls && ls /run/mcp-sandbox && test ! -e /var/lib -a ! -e /nix/var", "a")
    assert (seen["stdout"], seen["exit_code"]) == ("etc\njobs\n", 0), seen
    assert agent.call("run_code", code="print(6 * 7)", language="python")["stdout"] == "42\n"

with subtest("the host workspace sees the Nix daemon, and neither sandboxes nor other services' files"):
    sandbox.succeed("mkdir -p /srv/site /var/lib/site && touch /srv/site/file /var/lib/site/file")
    assert agent.sh("ls /var/lib; test ! -e /srv -a -d /nix/var/nix/daemon-socket") == "mcp-sandbox-workspace"
    assert agent.sh("unshare --user --map-root-user id -u") == "0"

with subtest("the host workspace and a sandbox are ordinary machines"):
    script = (
        "git init -q first && git -C first commit -qm x --allow-empty && lscpu >/dev/null && echo $USER $(whoami) ~"
    )
    assert agent.sh(script) == "agent agent /var/lib/mcp-sandbox-workspace"
    job = agent.run(f"{script}; echo ~agent; cat /sys/fs/cgroup/memory.max", "a")
    assert job["stdout"].split() == ["agent", "agent", "/home/agent", "/home/agent", "536870912"], job
    agent.call("copy_files", **{"from": "tiny-1-py3-none-any.whl"}, to=".", to_sandbox="a")
    job = agent.run("pip install -q --no-index tiny-1-py3-none-any.whl && tiny", "a")
    assert job["stdout"] == "installed\n", job

with subtest("a session outlives a restart of the server, and a change of size"):
    for language in ["python", "javascript"]:
        agent.finish("read_job", agent.call("run_code", sandbox="a", session=True, language=language, code="x = 6"))
    sandbox.succeed("systemctl restart mcp-sandbox")
    agent.call("sandbox_update", sandbox="a", size="medium")
    for language in ["python", "javascript"]:
        assert agent.call("run_code", sandbox="a", session=True, language=language, code="x * 7")["value"] == "42"
    assert agent.run("cat /sys/fs/cgroup/memory.max", "a")["stdout"] == "2147483648\n"
    agent.call("sandbox_update", sandbox="a", size="small")

with subtest("ssh in a sandbox reads NixOS's configuration, which includes a file of root's"):
    job = agent.run("ssh -G vsock/1", "a")
    assert "systemd-ssh-proxy" in job["stdout"], job

with subtest("cgroup v2 holds a sandbox to its size"):
    own = sandbox.succeed(f"dirname $(grep -lx 536870912 {group}/sandbox-*/memory.max)").strip()
    limits = sandbox.succeed(f"cd {own} && cat memory.max cpu.max pids.max")
    assert limits.split() == ["536870912", "100000", "100000", "256"], limits
    assert agent.run("python3 -c 'kept = bytearray(b\"x\") * 700_000_000'", "a")["reason"] == "memory"
    forks = agent.run("python3 -c 'import os, time\nwhile os.fork(): pass\ntime.sleep(600)'", "a")
    assert "reached its limit of 256 processes" in forks["note"], forks
    assert agent.sh("echo unharmed") == "unharmed"
    agent.call("sandbox_stop", sandbox="a", delete=True)
    sandbox.fail(f"test -e {own}")

with subtest("so does a standalone server that root starts"):
    sandbox.succeed("touch /root/empty.toml")
    options = "--config /root/empty.toml --state-dir /tmp/alone"
    sandbox.succeed(
        f"systemd-run --unit alone --service-type notify $(command -v mcp-sandbox) {options} serve --listen 127.0.0.1:8751 --workspace /tmp/work"
    )
    sandbox.succeed(f"mcp-sandbox {options} doctor | grep 'with limits on memory, CPU and tasks'")
    sandbox.succeed("systemctl stop alone")
    sandbox.fail("ls -d /sys/fs/cgroup/mcp-sandbox-*")
