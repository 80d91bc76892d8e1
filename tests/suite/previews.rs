//! Real frameworks with their default settings, behind a preview link, nginx and TLS. `tests/clients/previews.mjs` is the visitor.

use std::process::Command;

use crate::official_clients::client;
use crate::support::*;

/// As the NixOS module has it.
const NGINX: &str = r#"
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
  access_log off; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  map $http_upgrade $connection_upgrade { default upgrade; "" close; }
  server {
    listen 127.0.0.1:TLS_PORT ssl http2; ssl_certificate tls.pem; ssl_certificate_key tls.pem;
    location / {
      proxy_pass http://127.0.0.1:SERVER_PORT; proxy_http_version 1.1;
      proxy_buffering off; proxy_request_buffering off; proxy_read_timeout 120s;
      proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $connection_upgrade;
      proxy_set_header Host $host; proxy_set_header X-Real-IP $remote_addr;
      proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for; proxy_set_header X-Forwarded-Proto $scheme;
      proxy_set_header X-Forwarded-Host $host; proxy_set_header X-Forwarded-Server $hostname;
    }
  }
}"#;

fn visit(framework: &str) {
    let server =
        Setup::new("public_url = \"https://mcp.example.com\"\npreview_domain = \"preview.example.net\"").start();
    let (issued, port) = (rcgen::generate_simple_self_signed(["*.preview.example.net".into()]).unwrap(), free_port());
    write(server.setup.path("nginx/tls.pem"), issued.cert.pem() + &issued.signing_key.serialize_pem());
    let config = NGINX.replace("TLS_PORT", &port.to_string()).replace("SERVER_PORT", &server.setup.port.to_string());
    let config = write(server.setup.path("nginx/nginx.conf"), config);
    let mut nginx = Command::new(which::which("nginx").unwrap_or("/usr/sbin/nginx".into()));
    let _nginx = Process(
        nginx.args(["-e", "stderr", "-p"]).arg(server.setup.path("nginx")).arg("-c").arg(config).spawn().unwrap(),
    );
    eventually("nginx listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    run_for(400, client("node", &server, &["previews.mjs", framework]).env("TLS_PORT", port.to_string()), b"").ok();
}

#[test]
fn vite() {
    visit("vite");
}

#[test]
fn next() {
    visit("next");
}

#[test]
fn django() {
    visit("django");
}

#[test]
fn fastapi() {
    visit("fastapi");
}

#[test]
fn flask() {
    visit("flask");
}
