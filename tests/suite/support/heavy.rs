//! The slower steps of mixed work, and the check of what the server has acknowledged.

use super::git_host::{GitHost, IDENTITY};
use super::images::{Archive, ImageRegistry, Layer, busybox};
use super::mixed::{Client, Fact, Step, word};
use super::*;

pub const HEAVY: [&str; 5] = ["git", "images", "snapshots", "sessions", "the browser"];

/// The services that the server works with.
pub struct Outside {
    pub production: Production,
    git: GitHost,
    registry: ImageRegistry,
    base: Layer,
}

impl Outside {
    pub fn start() -> Self {
        let git = GitHost::start();
        git.owner.push("first");
        Self { production: Production::new("", ""), git, registry: ImageRegistry::open(), base: busybox().gzip() }
    }

    /// `config` must have only dotted keys.
    pub fn setup(&mut self, config: &str) -> Setup {
        let setup = self.production.setup(&format!("{config}\n{}", self.git.listing("app")));
        self.registry.allow(self.git.trusted_by(setup))
    }

    /// `kind` is one of [`HEAVY`].
    pub fn step(&self, client: &Client, kind: &str) -> Step {
        match kind {
            "git" => self.clone_and_push(client),
            "images" => self.pull_a_new_image(client),
            "snapshots" => restore_save_and_fork(client),
            "sessions" => count_in_a_session(client),
            _ => click_in_the_browser(client),
        }
    }

    /// Panics if the fact no longer holds.
    pub fn check(&self, client: &Client, fact: &Fact) -> Step {
        let holds = match fact {
            Fact::File { sandbox, path, content } => {
                client.text("read_file", json!({ "sandbox": sandbox, "path": path }))? == *content
            }
            Fact::Output { job, stdout } => {
                // A job that has ended cannot have been lost since, so its ending is read past `Client::call`.
                let read = client.structure("read_job", json!({ "job": job }));
                assert!(!read.as_ref().is_err_and(|failure| failure.contains("was killed")), "{fact:?}: {read:?}");
                read.map(|read| read["stdout"] == *stdout && read["exit_code"] == 0)?
            }
            Fact::Link { url, content } => client.download(url)? == *content,
            Fact::Sandbox { name, exists } => {
                let listed = client.listed(name)?;
                listed.is_some() == *exists && listed.is_none_or(|sandbox| sandbox["state"] != "broken")
            }
            Fact::Snapshot { sandbox, name } => snapshots(client, sandbox)?.contains(name),
            Fact::Push { branch, commit } => self.git.git(&format!("rev-parse refs/heads/{branch}")) == *commit,
            Fact::Recorded { word, after_ms } => {
                // The trail drops its oldest records.
                let query = "SELECT max(instr(detail, ?1)) > 0 OR min(time_ms) >= ?2 FROM audit";
                let db = rusqlite::Connection::open(client.server.setup.path("state/state.db")).unwrap();
                db.query_one(query, rusqlite::params![word, after_ms], |row| row.get(0)).unwrap()
            }
        };
        assert!(holds, "lost: {:.300}", format!("{fact:?}"));
        Ok(())
    }

    fn clone_and_push(&self, client: &Client) -> Step {
        let branch = format!("agent/{}", word());
        let url = self.git.url("app.git");
        let script = format!(
            "set -e; {IDENTITY}; rm -rf app; git clone -q --single-branch {url} app; cd app; git switch -qc {branch}
             echo {branch} >file; git add file; git commit -qm Change; git push -q origin HEAD; git rev-parse HEAD"
        );
        let result = client.run(json!({ "command": script, "cwd": client.name }))?;
        if result["exit_code"] != 0 {
            return Err(format!("git failed: {}", result["stderr"].str().lines().last().unwrap_or_default()));
        }
        let pushed = Fact::Push { branch, commit: result["stdout"].str().trim().into() };
        self.check(client, &pushed)?;
        if let Some(Fact::Push { branch, .. }) = client.forget("push") {
            self.git.git(&format!("update-ref -d refs/heads/{branch}"));
        }
        client.remember("push", pushed);
        Ok(())
    }

    fn pull_a_new_image(&self, client: &Client) -> Step {
        let name = &client.name;
        let word = word();
        let layers = [self.base.clone(), Archive::new().file("word", &word).layer()];
        client.create(name, json!({ "image": self.registry.push(&format!("{name}:{word}"), &layers) }))?;
        assert_eq!(client.run(json!({ "command": "cat /word", "sandbox": name }))?["stdout"], word);
        client.delete(name)
    }
}

/// A snapshot's one file holds the snapshot's name.
fn restore_save_and_fork(client: &Client) -> Step {
    let sandbox = own_sandbox(client)?;
    let fork = format!("{}-fork", client.name);
    let name = word();
    let read = |sandbox: &str| client.text("read_file", json!({ "sandbox": sandbox, "path": "file" }));
    let write = |text: &str| client.call("write_file", json!({ "sandbox": sandbox, "path": "file", "content": text }));
    if let Some(Fact::Snapshot { name, .. }) = client.recall("snapshot") {
        write("changed")?;
        client.call("sandbox_restore", json!({ "sandbox": sandbox, "name": name }))?;
        assert_eq!(read(sandbox)?, name);
    }
    write(&name)?;
    let earlier = snapshots(client, sandbox)?;
    client.call("sandbox_snapshot", json!({ "sandbox": sandbox, "name": name }))?;
    client.remember("snapshot", Fact::Snapshot { sandbox: sandbox.into(), name: name.clone() });
    for name in earlier {
        client.call("sandbox_snapshot", json!({ "sandbox": sandbox, "name": name, "delete": true }))?;
    }
    client.create(&fork, json!({ "from": format!("{sandbox}@{name}") }))?;
    assert_eq!(read(&fork)?, name);
    client.delete(&fork)
}

/// A session keeps its variables, or says that it has lost them.
fn count_in_a_session(client: &Client) -> Step {
    let sandbox = own_sandbox(client)?;
    for (language, [set, get]) in
        [("python", ["n = '#'", "globals().get('n')"]), ("javascript", ["n = '#'", "globalThis.n"])]
    {
        let word = word();
        let cell = |code: &str| {
            let arguments = json!({ "sandbox": sandbox, "session": true, "language": language, "code": code });
            client.structure("run_code", arguments)
        };
        cell(&set.replace('#', &word))?;
        let result = cell(get)?;
        if result["note"].as_str().is_some_and(|note| note.contains("its variables are gone")) {
            return Err("The session was lost.".into());
        }
        assert_eq!(result["value"], format!("'{word}'"), "{result}");
    }
    Ok(())
}

fn click_in_the_browser(client: &Client) -> Step {
    let sandbox = own_sandbox(client)?;
    let word = word();
    let page = format!("<button onclick=\"document.title = 'clicked ' + '{word}'\">Go</button>");
    client.call("write_file", json!({ "sandbox": sandbox, "path": "page.html", "content": page }))?;
    let actions = json!([{ "action": "click", "target": "button" }]);
    let arguments = json!({ "sandbox": sandbox, "session": true, "url": "/workspace/page.html", "actions": actions, "wait_seconds": 0 });
    let blocks = client.call("sandbox_browse", arguments)?["content"].take();
    let texts: Vec<&str> = blocks.as_array().unwrap().iter().filter_map(|block| block["text"].as_str()).collect();
    has(&texts.concat(), &format!("clicked {word}"));
    Ok(())
}

/// The client's lasting sandbox, which is made at its first use.
fn own_sandbox<'a>(client: &'a Client) -> Step<&'a str> {
    if client.recall(&client.name).is_none() {
        client.create(&client.name, json!({}))?;
    }
    Ok(&client.name)
}

fn snapshots(client: &Client, sandbox: &str) -> Step<Vec<String>> {
    let listed = client.listed(sandbox)?.unwrap();
    Ok(listed["snapshots"].as_array().into_iter().flatten().map(|snapshot| snapshot["name"].str().into()).collect())
}
