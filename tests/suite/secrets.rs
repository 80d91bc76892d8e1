//! A project's `env_file`. The VM tests show that no other user can read it, and that the journal is masked.

use crate::support::*;

const SECRET: &str = "s3cr3t-päss$word";

fn with_secrets(content: impl AsRef<[u8]>) -> Production {
    let production = Production::new("", "");
    let file = write(production.path("app.env"), content);
    production.configure("", &format!("env_file = \"{}\"\n[projects.other]\nstatus = [\"env\"]", file.display()));
    production
}

#[test]
fn its_commands_get_the_values_and_no_reply_shows_them() {
    let production = with_secrets(format!("KEY={SECRET}\n"));
    let script = r#"set -x; echo "$KEY" | tee -a $ROOT/app.log >$ROOT/public/live; printf %s "$KEY" | base64; exit 1"#;
    production.push_script("one", script);
    let job = production.ask("deploy project=app").json;
    assert_eq!(production.live(), SECRET);
    has(job["output"].str(), "+ echo [redacted]");
    assert_eq!(production.ask("status project=app").ok()["state"], "[redacted]");
    assert_eq!(production.ask("logs project=app").ok()["output"], "[redacted]\n");
    assert_eq!(production.ask("logs project=app match=s3cr").ok()["output"], "");
    for offset in 0..SECRET.len() {
        let page = production.ask(&format!("read_file project=app path=live byte_offset={offset}")).ok();
        assert_eq!(page["output"], "[redacted]\n");
    }
    let elsewhere = [job.to_string(), production.ask("status project=other").ok().to_string()].concat();
    assert!(!elsewhere.contains("s3cr3t") && !elsewhere.contains("czNjcjN0"), "{elsewhere}");
    let stored = run(std::process::Command::new("grep").args(["-rl", "s3cr3t"]).arg(production.path("state")));
    assert_eq!(stored.stdout, "");
}

#[test]
fn the_file_as_people_save_it_gives_the_same_value() {
    let clean = format!("KEY={SECRET}\n");
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let typed =
        [format!("\u{feff}KEY={SECRET}\r\n"), format!("# key\n export KEY = '{SECRET}' "), format!("KEY=\"{SECRET}\"")];
    for content in typed.map(String::into_bytes).into_iter().chain([utf16]) {
        let production = with_secrets(content);
        production.push_script("one", r#"printf '<%s>' "$KEY" >$ROOT/public/live"#);
        production.ask("deploy project=app").ok();
        assert_eq!(production.live(), format!("<{SECRET}>"));
    }
}

#[test]
fn without_its_secrets_a_project_runs_nothing_and_shows_nothing() {
    let production = with_secrets(format!("A=1\nKEY {SECRET}\n"));
    write(production.path("app.log"), SECRET);
    production.push("one");
    for reason in ["app.env:2: this is not NAME=VALUE", "does not exist"] {
        for request in ["deploy project=app", "logs project=app", "read_file project=app path=live"] {
            let reply = production.ask(request).json.to_string();
            assert!(reply.contains(reason) && !reply.contains("s3cr3t"), "{reply}");
        }
        write(production.path("app.env"), "");
        std::fs::remove_file(production.path("app.env")).unwrap();
    }
    assert!(production.runs().is_empty());
}

#[test]
fn a_secret_is_masked_when_base64_wraps_it_and_when_its_url_is_printed_in_part() {
    let key: String = (0..99).map(|_| fastrand::alphanumeric()).collect();
    let production = with_secrets(format!(
        "KEY={key}\nMONGO=mongodb://app:m0ngo-passw0rd@db1:27017,db2:27017/shop\n\
         PG=postgresql://app:p0stgres-passw0rd@/shop?host=/run/postgresql\n"
    ));
    production
        .push_script("one", r#"printf %s "$KEY" | base64 | tee $ROOT/encoded; echo "${MONGO%/*}" "${PG%%/shop*}""#);
    let output = production.ask("deploy project=app").ok()["output"].str().to_owned();
    let encoded = read(production.path("encoded"));
    assert_eq!(encoded.lines().count(), 2);
    assert!(encoded.lines().all(|line| !output.contains(&line[..24])), "{output}");
    assert!(output.contains("[redacted]") && !output.contains("passw0rd"), "{output}");
}

#[test]
fn a_secret_that_fills_its_env_file_is_masked() {
    let key: String = (0..250_000).map(|_| fastrand::alphanumeric()).collect();
    let production = with_secrets(format!("KEY={key}\n"));
    let shows = format!("[\"cat\", {:?}]", write(production.path("processes"), format!("app --key {key}\n")));
    production.reconfigure("[\"env\"]", &shows);
    assert_eq!(production.ask("status project=other").ok()["state"], "app --key [redacted]");
}

#[test]
fn an_action_and_another_project_cannot_show_a_projects_secret() {
    let production = with_secrets(format!("KEY={SECRET}\n"));
    let shows = format!("[\"cat\", {:?}]", write(production.path("processes"), format!("app --key {SECRET}\n")));
    production.reconfigure(
        "[\"env\"]",
        &format!("{shows}\n[actions.ps]\ndescription = \"List.\"\nread_only = true\nargv = {shows}"),
    );
    assert_eq!(production.ask("ps").ok()["output"], "app --key [redacted]\n");
    assert_eq!(production.ask("status project=other").ok()["state"], "app --key [redacted]");

    write(production.path("app.env"), format!("KEY={SECRET}\na slip"));
    assert_eq!(production.ask("ps").ok()["output"], "app --key [redacted]\n");
    production.reconfigure("env_file", "socket = \"/run/missing.sock\"\nenv_file");
    let output = production.ask("ps").json.to_string();
    assert!(output.contains("could not be masked") && !output.contains("s3cr3t"), "{output}");
}
