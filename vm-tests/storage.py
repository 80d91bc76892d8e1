def switch(specialisation):
    sandbox.succeed(f"/run/booted-system/specialisation/{specialisation}/bin/switch-to-configuration test", timeout=400)


def push_busybox():
    curl = "curl -sSf -u me:secret"
    url = "http://localhost:5000/v2/busybox"

    def upload(file, kind):
        digest = "sha256:" + sandbox.succeed(f"sha256sum {file}").split()[0]
        place = sandbox.succeed(f"{curl} -X POST -w '%header{{location}}' {url}/blobs/uploads/")
        sandbox.succeed(f"{curl} -T {file} '{place}&digest={digest}'")
        size = int(sandbox.succeed(f"stat -c %s {file}"))
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": size}

    architecture = "arm64" if "aarch64" in sandbox.succeed("uname -m") else "amd64"
    config = json.dumps({"os": "linux", "architecture": architecture})
    sandbox.succeed(
        "mkdir -p /tmp/image/bin && cp /etc/busybox /tmp/image/bin && /tmp/image/bin/busybox --install /tmp/image/bin",
        f"tar -C /tmp/image -czf /tmp/layer . && echo {shlex.quote(config)} >/tmp/config",
    )
    kind = "application/vnd.oci.image.manifest.v1+json"
    parts = {"config": upload("/tmp/config", "config.v1+json"), "layers": [upload("/tmp/layer", "layer.v1.tar+gzip")]}
    manifest = shlex.quote(json.dumps({"schemaVersion": 2, "mediaType": kind} | parts))
    sandbox.succeed(f"{curl} -X PUT -H 'Content-Type: {kind}' -d {manifest} {url}/manifests/latest")


def listed(name):
    return next(each for each in agent.call("sandbox_list")["sandboxes"] if each["name"] == name)


def fill(name, file="big"):
    """Writes until the file system refuses, and returns the megabytes that it took."""
    job = agent.run(f"cat /dev/zero >{file}", name)
    assert job["exit_code"] == 1 and "No space left on device" in job["stderr"], job
    assert "may have reached its limit" in job["note"], job
    return int(agent.sh(f"stat -c %s {file}", name)) >> 20


sandbox.wait_for_unit("mcp-sandbox.service", timeout=240)
sandbox.wait_for_unit("multi-user.target", timeout=240)
sandbox.wait_for_open_port(5000)
agent = Mcp(sandbox, "http://127.0.0.1:8750")
agent.sign_in(sandbox.succeed("cat /var/lib/mcp-sandbox/initial-admin-password").strip())
push_busybox()

with subtest("an image is pulled with a password that the agent cannot read, and forked without a copy"):
    made = agent.call("sandbox_create", name="image", image="localhost:5000/busybox", size="small")
    assert made["state"] == "running" and "copied" not in made["note"], made
    assert agent.sh("rm /bin/vi; rm -r /etc; mkdir -m 0 /etc; echo 1 >/etc/own; id -u", "image") == "0"
    agent.sh("mkdir -m 700 /data; touch /data/file; chown -R 70:70 /data /workspace; httpd -p 80 -h /etc", "image")
    assert agent.sh("curl -fsS image.sandbox/own") == "1"
    agent.call("sandbox_snapshot", sandbox="image", name="one")
    agent.call("sandbox_create", name="fork", **{"from": "image@one"})
    assert agent.sh("echo 2 >>/etc/own; cat /etc/own", "fork") == "1\n2"
    assert agent.sh("cat /etc/own", "image") == "1"
    agent.denied("cat /etc/registry-password")

with subtest("on the host's disk, a full sandbox is stopped"):
    assert agent.call("sandbox_create", name="over", size="small")["disk_limit"] == "soft"
    job = agent.run("fallocate -xl 50M big; sleep 600", "over")
    assert (job["status"], job["reason"]) == ("killed", "disk"), job
    assert "are soft" in sandbox.succeed("mcp-sandbox doctor")

with subtest("sandboxes move to their own file system whole, even one that is over its limit"):
    # A job would be stopped for writing this.
    sandbox.succeed("head -c 40M /dev/urandom >/var/lib/mcp-sandbox-runner/sandboxes/over/workspace/big")
    switch("own")
    sandbox.succeed("systemctl restart mcp-sandbox-runner", timeout=300)
    assert sandbox.succeed("stat -f -c %T /var/lib/mcp-sandbox-runner/sandboxes/") == "xfs\n"
    assert agent.sh("test ! -e /bin/vi && ls /etc && cat /etc/own", "fork") == "own\n1\n2"
    assert agent.sh("stat -c %u /data/file /workspace", "fork").split() == ["70", "70"]
    # Each listing measures it. The start between them moves its files and sets a reserve aside, which is no growth.
    assert listed("over")["disk_bytes"] >> 20 == 40
    assert agent.sh("sleep 2; stat -c %s big", "over") == str(40 << 20)
    over = listed("over")
    assert (over["state"], over["disk_bytes"] >> 20) == ("running", 40), over
    agent.sh("rm big", "over")
    assert listed("over")["disk_limit"] == "hard"
    assert "are hard" in sandbox.succeed("mcp-sandbox doctor")
    agent.call("sandbox_stop", sandbox="over", delete=True)

with subtest("a write past the hard limit fails, harms no other sandbox, and files can be deleted"):
    assert agent.call("sandbox_create", name="plain", size="small")["disk_limit"] == "hard"
    bystander = agent.call("run_command", sandbox="fork", command="sleep 700", wait_seconds=0)
    assert 24 <= fill("plain") < 30
    assert agent.run("head -c 2M /dev/zero >/tmp/more", "plain")["exit_code"] == 1
    agent.sh("head -c 5M /dev/zero >file; rm file", "fork")
    assert agent.call("read_job", job=bystander["job"], wait_seconds=0)["status"] == "running"
    agent.sh("rm big /tmp/more; sleep 2; head -c 5M /dev/zero >file", "plain")

with subtest("a sandbox cannot leave its project"):
    # FS_IOC_FSSETXATTR, with project 0.
    leave = "import fcntl, os; fcntl.ioctl(os.open('.', 0), 0x401C5820, bytes(28))"
    assert "Invalid argument" in agent.run(f"python3 -c {shlex.quote(leave)}", "plain")["stderr"]

with subtest("a full overlay starts again and can be emptied, and a snapshot counts until it is deleted"):
    assert 24 <= fill("image", "/big") < 30
    agent.call("sandbox_stop", sandbox="image")
    assert agent.sh("stat -c %s /big", "image")
    agent.call("sandbox_snapshot", sandbox="image", name="full")
    agent.sh("rm /big", "image")
    assert fill("image") < 4
    agent.call("sandbox_snapshot", sandbox="image", name="full", delete=True)
    agent.call("sandbox_stop", sandbox="image")
    agent.sh("sleep 2", "image")
    assert 24 <= fill("image") < 30
    agent.call("sandbox_restore", sandbox="image", name="one")
    agent.sh("sleep 2; fallocate -l 20M big", "image")

with subtest("an overlay that has used up its inodes starts again and can be emptied"):
    files = "mkdir many; cd many; seq 9000 | xargs touch 2>&1 | tail -n 1"
    assert "No space left on device" in agent.run(f"rm /workspace/big; {files}", "image")["stdout"]
    agent.call("sandbox_stop", sandbox="image")
    agent.sh("rm -r many", "image")

with subtest("a larger size has a larger hard limit, and the file system grows while jobs run"):
    agent.call("sandbox_update", sandbox="plain", size="medium")
    assert agent.sh("head -c 45M /dev/zero >big; stat -c %s file", "plain") == str(5 << 20)
    assert listed("plain")["disk_limit"] == "hard"
    size = "df --output=size -m /var/lib/mcp-sandbox-storage | tail -n 1"
    before = int(sandbox.succeed(size))
    switch("larger")
    assert int(sandbox.succeed(size)) == before + 80
    assert agent.call("read_job", job=bystander["job"], wait_seconds=0)["status"] == "running"
    made = agent.call("sandbox_create", name="large", size="large")
    assert (made["disk_mb"], made["disk_limit"]) == (100, "hard"), made
