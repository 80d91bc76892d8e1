//! A real nginx.

use std::path::Path;
use std::process::Command;

use super::*;

/// Starts nginx in `directory`, with `http` as the content of that block. It has `tls.pem`, a certificate for `name` and its key.
pub fn start_nginx(directory: &Path, name: &str, port: u16, http: &str) -> Process {
    let issued = rcgen::generate_simple_self_signed([name.into()]).unwrap();
    write(directory.join("tls.pem"), issued.cert.pem() + &issued.signing_key.serialize_pem());
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
         http {{
           access_log off; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
           {http}
         }}"
    );
    let config = write(directory.join("nginx.conf"), config);
    let mut nginx = Command::new(which::which("nginx").unwrap_or("/usr/sbin/nginx".into()));
    let nginx = Process::start(nginx.args(["-e", "stderr", "-p"]).arg(directory).arg("-c").arg(config));
    eventually("nginx listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    nginx
}
