//! `sandbox_browse`, with Chromium.

use crate::sandboxes::sh;
use crate::support::*;

const FORM: &str = r##"<!doctype html><title>Form</title><meta name=viewport content="width=device-width">
<h1>Order</h1>
<form onsubmit="event.preventDefault(); log(JSON.stringify([...new FormData(this).values()].map((v) => v.name ?? v)))">
  <label>Name <input name=n value=old required></label>
  <label>Secret <input name=s type=password></label>
  <label>Size <select name=z><option value=s>Small<option value=l>Large</select></label>
  <label><input type=checkbox name=c> Gift</label>
  <label>Day <input type=date name=d></label>
  <label>Photo <input type=file name=f></label>
  <button>Send</button>
</form>
<input id=keys onkeyup="log(`key ${event.key}`)"><input id=slider type=range max=10 onkeyup="log(`slid to ${value}`)">
<label><input id=styled type=checkbox style="width: 0; height: 0; margin: 0" onchange="log('styled')"> Styled</label>
<button id=off disabled>Off</button>
<div style="position: relative"><button id=under>Under</button><div class=veil style="position: absolute; inset: 0"></div></div>
<button id=ask onclick="confirm('Sure?') && setTimeout(log, 700, 'late')">Ask</button>
<a href="other.html" target=_blank>Other</a>
<iframe srcdoc="<button onclick='parent.log(`framed`)'>Inner</button>"></iframe>
<pre id=out></pre><div style="height: 3000px"></div><button id=far ontouchstart="log('touched')" onclick="log('far')">Far</button>
<script>function log(text) { out.append(text + "\n") }; document.cookie ||= "visit=" + Math.random()</script>"##;

fn serving(config: &str, page: &str) -> Server {
    let server = Setup::new(config).start();
    let other = "<title>Other</title><button onclick=window.close()>Close</button>";
    let files = json!([{ "path": "index.html", "content": page }, { "path": "other.html", "content": other }]);
    server.facts("sandbox_create", json!({ "name": "a", "files": files }));
    server.facts("run_command", json!({ "sandbox": "a", "command": "python3 -m http.server", "wait_for": "Serving" }));
    server
}

fn arguments(url: &str, actions: &[[&str; 3]]) -> Value {
    let actions: Vec<_> = actions
        .iter()
        .map(|[action, target, text]| json!({ "action": action, "target": target, "text": text }))
        .collect();
    json!({ "sandbox": "a", "session": true, "url": url, "actions": actions, "wait_seconds": 0 })
}

#[track_caller]
fn act(server: &Server, url: &str, actions: &[[&str; 3]]) -> String {
    server.texts("sandbox_browse", arguments(url, actions)).join("\n")
}

#[track_caller]
fn reference(page: &str, control: &str) -> String {
    has(page, &format!("- {control} ["));
    page.split_once(&format!("- {control} [")).unwrap().1.split_once(']').unwrap().0.into()
}

fn has_chromium(server: &Server) -> bool {
    descendants(server.pid()).iter().any(|(_, command)| command.contains("chrom"))
}

#[test]
fn a_form_is_filled_in_by_the_outlines_references() {
    let server = serving("", FORM);
    let page = act(&server, "localhost:8000", &[]);
    let [name, secret, size, gift, inner] =
        ["textbox \"Name\"", "textbox \"Secret\"", "combobox \"Size\"", "checkbox \"Gift\"", "button \"Inner\""]
            .map(|control| reference(&page, control));
    has(&page, &format!("  - textbox \"Name\" [{name}] value=\"old\" required\n"));
    has(&page, "value=\"Small\" options: \"Small\", \"Large\"\n");
    let page = act(
        &server,
        "",
        &[
            ["type", &name, "Zoë \"'<b>"],
            ["press", "", "!"],
            ["type", &secret, "hunter2"],
            ["select", &size, "Large"],
            ["click", &gift, ""],
            ["type", "[name=d]", "2030-12-31"],
            ["type", "[name=f]", "other.html"],
            ["press", &name, "Enter"],
            ["click", &inner, ""],
            ["click", "#ask", ""],
            ["wait", "#out", "late"],
            ["click", "#far", ""],
            ["eval", "", "scrollY > 2000"],
            ["scroll", "", "top"],
            ["scroll", "", "120"],
            ["eval", "#far", "({ y: scrollY, text: await element.innerText })"],
            ["eval", "", "() => '\\ud83d'"],
        ],
    );
    has(&page, "[\"Zoë \\\"'<b>!\",\"hunter2\",\"l\",\"on\",\"2030-12-31\",\"other.html\"]\nframed\nlate\nfar\n");
    has(&page, "Action 13 gave: true\nAction 16 gave: {\"y\":120,\"text\":\"Far\"}\nAction 17 gave: \u{fffd}\n");
    has(&page, "A dialog (confirm) was accepted: Sure?");
    has(&page, &format!("[{secret}] value=\"•••••••\""));
    has(&page, &format!("[{gift}] checked"));
    assert!(!json!(server.trail(&[])).to_string().contains("hunter2"));

    let more = [
        ["type", "#keys", "a+"],
        ["type", "#slider", "7"],
        ["click", "#styled", ""],
        ["eval", "", "return keys.value"],
    ];
    let page = act(&server, "", &more);
    has(&page, "key a\nkey +\nslid to 7\nstyled\n");
    has(&page, "Action 4 gave: a+");
    for _ in 0..5 {
        has(&act(&server, "", &[["click", "a", ""]]), "Title: Other");
        has(&act(&server, "", &[["click", "button", ""]]), "Title: Form");
    }
}

#[test]
fn a_failed_action_says_which_one_and_why_and_shows_the_page() {
    let server = serving("", FORM);
    let old = reference(&act(&server, "localhost:8000", &[]), "button \"Send\"");
    act(&server, "localhost:8000/?again", &[]);
    for (action, reason) in [
        (["click", "#missing", ""], "(click #missing) failed: Nothing on the page matches it."),
        (["click", &old, ""], "That reference is not on this page"),
        (["click", "text=Send", ""], "neither a reference"),
        (["click", "#off", ""], "<button#off> is disabled"),
        (["click", "#under", ""], "covered by <div.veil>"),
        (["select", "select", "Huge"], "It has: \"Small\", \"Large\""),
        (["press", "", "Any"], "is not a key"),
        (["eval", "", "nope()"], "ReferenceError: nope is not defined"),
    ] {
        let result = server.call(
            "sandbox_browse",
            arguments("", &[["eval", "", "log('first')"], action, ["eval", "", "log('never')"]]),
        );
        let text = result["content"][0]["text"].str();
        assert!(result["isError"] == true && text.starts_with("Action 2 of 3 (") && !text.contains("never"), "{text}");
        has(text, reason);
        has(text, "first\n");
        assert_eq!(result["content"][1]["type"], "image");
    }
}

#[test]
fn a_session_keeps_its_cookies_and_size_until_it_is_idle() {
    let server = serving("sandboxes.browser_idle_seconds = 12", FORM);
    server.refuses("sandbox_browse", json!({ "sandbox": "a" }), Kind::Invalid, "`url`");
    server.refuses("sandbox_browse", arguments("", &[]), Kind::Invalid, "no page yet");
    let look =
        [["click", "#far", ""], ["eval", "", "[innerWidth, /Mobile/.test(navigator.userAgent), document.cookie]"]];
    let first_line = |text: &str| text.lines().next().unwrap().to_owned();
    let mut alone = arguments("localhost:8000", &look);
    alone["session"] = false.into();
    let fresh = first_line(&server.texts("sandbox_browse", alone)[0]);
    has(&fresh, "[1280,false,\"visit=");

    let mut phone = arguments("localhost:8000", &look);
    (phone["width"], phone["height"]) = (390.into(), 844.into());
    let result = server.call("sandbox_browse", phone);
    let first = first_line(result["content"][0]["text"].str());
    has(&first, "[390,true,\"visit=");
    has(result["content"][0]["text"].str(), "touched\nfar\n");
    let png = base64::Engine::decode(&base64::prelude::BASE64_STANDARD, result["content"][1]["data"].str()).unwrap();
    assert_eq!(image::load_from_memory(&png).unwrap().to_rgb8().dimensions(), (390, 844));
    assert_eq!(first_line(&act(&server, "localhost:8000/?again", &look)), first);
    assert_ne!(first.split("visit").nth(1), fresh.split("visit").nth(1));

    eventually("Chromium has gone", || !has_chromium(&server));
    server.refuses("sandbox_browse", arguments("", &[]), Kind::Invalid, "Its page and cookies are gone");
}

#[test]
fn errors_and_failed_requests_are_listed_and_no_process_is_left() {
    let page = "<title>T</title><p>body</p><img src=gone.png><script>alert(1); console.error('logged', 2); \
                console.error('failed', { status: 422, body: { field: ['x'] } }); fetch('/', { method: 'PUT' }); \
                fetch('http://localhost:8001/api').catch(() => {}); fetch('https://cdn.test/').catch(() => {}); missing()</script>";
    let server = serving("", page);
    let seen = server
        .texts("sandbox_browse", json!({ "sandbox": "a", "url": "localhost:8000", "wait_seconds": 3 }))
        .join("\n");
    for part in [
        "Title: T\n",
        "- logged 2\n",
        "- failed {\"status\":422,\"body\":{\"field\":[\"x\"]}}\n",
        "missing is not defined",
        "Text:\nbody",
        "- GET http://localhost:8000/gone.png: 404",
        "- PUT http://localhost:8000/: 501",
        "- GET http://localhost:8001/api: net::ERR_CONNECTION_REFUSED",
        "Access to cdn.test was refused: this sandbox has no network. sandbox_update",
    ] {
        has(&seen, part);
    }
    eventually("Chromium has gone", || !has_chromium(&server));
}

#[test]
fn its_own_https_server_opens_and_each_failure_to_open_has_its_own_cure() {
    let server = serving("", "<title>Own</title><script>setTimeout(() => { while (location.search); }, 200)</script>");
    let issued = rcgen::generate_simple_self_signed(["elsewhere.example".into()]).unwrap();
    server.texts("write_file", json!({ "sandbox": "a", "path": "tls.pem", "content": issued.cert.pem() + &issued.signing_key.serialize_pem() }));
    let secure = "python3 -c 'import http.server as h, ssl; c = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER); c.load_cert_chain(\"tls.pem\"); \
                  s = h.ThreadingHTTPServer((\"\", 8443), h.SimpleHTTPRequestHandler); s.socket = c.wrap_socket(s.socket, True); print(\"up\"); s.serve_forever()'";
    server.facts("run_command", json!({ "sandbox": "a", "command": secure, "wait_for": "up" }));
    sh(&server, "a", "echo x >file.zip");
    for url in ["https://localhost:8443", "https://127.0.0.1:8443", "0.0.0.0:8000", "/workspace/index.html"] {
        has(&act(&server, url, &[]), "Title: Own");
    }
    for (url, cure) in [
        ("localhost:8001", "start the server in this workspace first"),
        ("localhost:8443", "https://"),
        ("https://localhost:8000", "Try http://"),
        ("localhost:6000", "Run the server on another"),
        ("localhost:8000/file.zip", "It is a download"),
        ("/missing.html", "There is no such file"),
        ("https://site.test", "sandbox_update"),
    ] {
        server.refuses("sandbox_browse", arguments(url, &[]), Kind::Invalid, cure);
    }
    let mut looping = arguments("localhost:8000/?loop", &[]);
    looping["wait_seconds"] = 2.into();
    has(&server.texts("sandbox_browse", looping)[0], "so its script was stopped");
}
