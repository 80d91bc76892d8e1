//! Real frameworks with their default settings, behind a preview link, nginx and TLS. `tests/clients/previews.mjs` is the visitor.

use crate::official_clients::client;
use crate::support::nginx::start_nginx;
use crate::support::*;

/// As the NixOS module has it.
const NGINX: &str = r#"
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
  }"#;

fn visit(framework: &str) {
    let server =
        Setup::new("public_url = \"https://mcp.example.com\"\npreview_domain = \"preview.example.net\"").start();
    let port = free_port();
    let config = NGINX.replace("TLS_PORT", &port.to_string()).replace("SERVER_PORT", &server.setup.port.to_string());
    let _nginx = start_nginx(&server.setup.path("nginx"), "*.preview.example.net", port, &config);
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
