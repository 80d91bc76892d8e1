//! Messages to the owner's phone.

use std::sync::{Arc, Mutex};

use crate::support::flow::Flow;
use crate::support::site::{Site, response};
use crate::support::*;

const TOPIC: &str = "a-long-and-secret-topic";

fn with_url(mut setup: Setup, port: u16) -> Setup {
    write(setup.path("notify"), format!("\u{feff}http://127.0.0.1:{port}/{TOPIC}\r\n"));
    setup.config = format!("notify.url_file = \"notify\"\n{}", setup.config);
    setup
}

#[test]
fn the_owner_hears_once_of_each_deploy_that_waits_or_fails_and_of_each_new_client() {
    let messages = Arc::new(Mutex::new(Vec::new()));
    let received = messages.clone();
    let phone = Site::start(&[], move |request| {
        received.lock().unwrap().push(request.head + &String::from_utf8(request.body).unwrap());
        response(200, "", "")
    });
    let next = |parts: &[&str]| {
        eventually("a message comes", || !messages.lock().unwrap().is_empty());
        let message = messages.lock().unwrap().remove(0);
        parts.iter().for_each(|part| has(&message, part));
        assert!(!message.contains("private output"));
    };
    let mut production = Production::new("", "");
    let server = with_url(production.setup(""), phone.port).start();
    let deploy = || server.call("prod_deploy", json!({ "project": "app" }))["structuredContent"].take();
    production.push("one");
    deploy();
    production.push("broken");
    deploy();
    next(&[
        &format!("POST /{TOPIC} "),
        "title: Rolled back",
        "The deploy of app on prod has failed, and was rolled back.\n",
    ]);

    production.configure("", "approval = true");
    production.push_script("late", "echo private output; exit 1");
    let waiting = deploy();
    deploy();
    next(&[&format!("click: {}\r\n", waiting["approval_url"].str()), "waits for your approval"]);
    // Nobody asks about it again.
    production.as_root(&["approve", waiting["job"].str()]);
    next(&["was rolled back", waiting["approval_url"].str()]);

    let flow = Flow::new(&server);
    flow.tokens();
    flow.tokens();
    next(&["“Test” was authorized", "Change production", "/admin/clients"]);
    has(&server.setup.cli(&["doctor"]).ok(), "ok    notify");
    next(&["doctor", "was authorized"]);
    next(&["doctor sent this"]);
}

#[test]
fn a_dead_endpoint_delays_nothing_and_is_named_without_its_url() {
    let (release, held) = std::sync::mpsc::channel::<()>();
    let held = Mutex::new(held);
    let phone = Site::start(&[], move |_| {
        let _ = held.lock().unwrap().recv();
        response(500, "", "")
    });
    let server = with_url(Setup::new(""), phone.port).start();
    Flow::new(&server).tokens();
    eventually("it hangs", || phone.seen.lock().unwrap().len() == 1);
    assert!(!server.log().contains("was not sent"), "the sign-in has not waited for that to fail");
    drop(release);
    let owner = server.owner();
    eventually("the overview says so", || {
        owner.text("/admin").contains("was not sent the URL in notify.url_file answers 500")
    });
    eventually("it is tried again", || phone.seen.lock().unwrap().len() > 1);
    assert!(!(server.log() + &owner.html("/admin")).contains(TOPIC));

    for (text, reason) in
        [("", "must hold one URL"), ("ntfy.example.com/a", "must hold one URL"), ("http://example.com/a", "Use https")]
    {
        write(server.setup.path("notify"), text);
        server.setup.cli(&["check-config"]).fails(reason);
    }
}
