//! A real registry on loopback, Debian's `docker-registry`, and small images for it.

use std::io::Write;
use std::net::TcpStream;
use std::process::{Command, Stdio};

use reqwest::blocking::{Client, RequestBuilder};
use tar::EntryType;
use tempfile::TempDir;

use super::*;

pub const REGISTRY_PASSWORD: &str = "a long password of the registry";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

pub struct ImageRegistry {
    _process: Process,
    pub dir: TempDir,
    pub port: u16,
    is_private: bool,
    http: Client,
}

/// A tar archive, with its media type's ending.
#[derive(Clone)]
pub struct Layer(pub Vec<u8>, pub &'static str);

/// Names are written as they are given, however wrong.
pub struct Archive {
    builder: tar::Builder<Vec<u8>>,
    owner: u64,
}

impl ImageRegistry {
    /// With TLS and a password.
    pub fn private() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let certificate = write(dir.path().join("certificate"), issued.cert.pem());
        let key = write(dir.path().join("key"), issued.signing_key.serialize_pem());
        let users = run(Command::new("htpasswd").args(["-nbB", "-C", "4", "me", REGISTRY_PASSWORD])).ok();
        let users = write(dir.path().join("users"), users);
        let more = json!({
            "http": { "tls": { "certificate": certificate, "key": key } },
            "auth": { "htpasswd": { "realm": "test", "path": users } },
        });
        Self::start(dir, more, true)
    }

    /// With neither.
    pub fn open() -> Self {
        Self::start(tempfile::tempdir().unwrap(), json!({}), false)
    }

    /// Another registry for the same images, with more settings.
    pub fn beside(&self, mut more: Value) -> Self {
        more["storage"] = json!({ "filesystem": { "rootdirectory": self.dir.path().join("storage") } });
        Self::start(tempfile::tempdir().unwrap(), more, false)
    }

    fn start(dir: TempDir, mut config: Value, is_private: bool) -> Self {
        let port = free_port();
        config["version"] = "0.1".into();
        config["http"]["addr"] = format!("127.0.0.1:{port}").into();
        config["validation"]["disabled"] = true.into();
        if config["storage"].is_null() {
            config["storage"] = json!({ "filesystem": { "rootdirectory": dir.path().join("storage") } });
        }
        let file = write(dir.path().join("config.yml"), config.to_string());
        let mut command = Command::new("docker-registry");
        let process =
            Process(command.arg("serve").arg(file).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        eventually("the registry listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        #[expect(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let trusted = reqwest::Certificate::from_pem_bundle(read(dir.path().join("certificate")).as_bytes()).unwrap();
        let http = Client::builder().no_proxy().tls_certs_only(trusted).timeout(None).build().unwrap();
        Self { _process: process, dir, port, is_private, http }
    }

    pub fn name(&self, image: &str) -> String {
        format!("localhost:{}/{image}", self.port)
    }

    /// Lets a server pull from it. The rest of the configuration must have only dotted keys before this.
    pub fn allow(&self, mut setup: Setup) -> Setup {
        let mut keys = format!("sandboxes.images = [\"{}\"]\n", self.name("*"));
        if self.is_private {
            write(setup.path("registry-password"), format!("me:{REGISTRY_PASSWORD}\r\n"));
            keys += &format!("sandboxes.registries.\"localhost:{}\".auth_file = \"registry-password\"\n", self.port);
            let trusted = read("/etc/ssl/certs/ca-certificates.crt") + &read(self.dir.path().join("certificate"));
            setup.env.push(("SSL_CERT_FILE".into(), write(setup.path("trusted"), trusted).display().to_string()));
        }
        setup.config = keys + &setup.config;
        setup
    }

    /// Returns the image's full name.
    pub fn push(&self, image: &str, layers: &[Layer]) -> String {
        self.push_with(image, layers, ARCHITECTURE, &[]);
        self.name(image)
    }

    /// Returns its entry for an index.
    pub fn push_with(&self, image: &str, layers: &[Layer], architecture: &str, env: &[&str]) -> Value {
        self.push_configured(image, layers, architecture, &json!({ "Env": env }))
    }

    /// `config` says how a container is run from it.
    pub fn push_configured(&self, image: &str, layers: &[Layer], architecture: &str, config: &Value) -> Value {
        let repository = image.split(':').next().unwrap();
        let config = json!({
            "architecture": architecture,
            "os": "linux",
            "config": config,
            "rootfs": { "type": "layers", "diff_ids": layers.iter().map(Layer::unpacked_digest).collect::<Vec<_>>() },
        });
        let upload = |kind: &str, bytes: &[u8]| {
            let begun = self.send(self.http.post(self.url(&format!("{repository}/blobs/uploads/"))));
            let place = format!("{}&digest={}", begun.header("location"), digest(bytes));
            self.send(self.http.put(place).body(bytes.to_vec()));
            json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest(bytes), "size": bytes.len() })
        };
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": upload("config.v1+json", config.to_string().as_bytes()),
            "layers": layers.iter().map(|layer| upload(&format!("layer.v1.tar{}", layer.1), &layer.0)).collect::<Vec<_>>(),
        });
        let mut entry = self.put_manifest(image, MANIFEST, &manifest);
        entry["platform"] = json!({ "os": "linux", "architecture": architecture });
        entry
    }

    /// Returns its digest.
    pub fn push_index(&self, image: &str, entries: &[Value]) -> Value {
        self.put_manifest(image, INDEX, &json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": entries }))["digest"].take()
    }

    /// Where it keeps a blob.
    pub fn file(&self, digest: &str) -> PathBuf {
        let hash = digest.trim_start_matches("sha256:");
        self.dir.path().join(format!("storage/docker/registry/v2/blobs/sha256/{hash:.2}/{hash}/data"))
    }

    fn put_manifest(&self, image: &str, kind: &str, manifest: &Value) -> Value {
        let ((repository, tag), body) = (image.split_once(':').unwrap_or((image, "latest")), manifest.to_string());
        let request = self.http.put(self.url(&format!("{repository}/manifests/{tag}")));
        self.send(request.header("content-type", kind).body(body.clone()));
        json!({ "mediaType": kind, "digest": digest(body.as_bytes()), "size": body.len() })
    }

    fn url(&self, path: &str) -> String {
        format!("http{}://localhost:{}/v2/{path}", if self.is_private { "s" } else { "" }, self.port)
    }

    fn send(&self, request: RequestBuilder) -> server::Answer {
        let answer = server::send(request.basic_auth("me", Some(REGISTRY_PASSWORD)));
        assert!(answer.status < 300, "{}", answer.text);
        answer
    }
}

impl Layer {
    fn unpacked_digest(&self) -> String {
        match self.1 {
            "+gzip" => {
                let mut unpacked = Vec::new();
                let _ = std::io::copy(&mut flate2::read::GzDecoder::new(&self.0[..]), &mut unpacked);
                digest(&unpacked)
            }
            "+zstd" => digest(&zstd::decode_all(&self.0[..]).unwrap()),
            _ => digest(&self.0),
        }
    }

    pub fn gzip(self) -> Self {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&self.0).unwrap();
        Self(encoder.finish().unwrap(), "+gzip")
    }

    /// In two frames, as some builders write it.
    pub fn zstd(self) -> Self {
        let (head, tail) = self.0.split_at(self.0.len() / 2);
        Self([head, tail].map(|half| zstd::encode_all(half, 1).unwrap()).concat(), "+zstd")
    }
}

impl Archive {
    pub fn new() -> Self {
        Self { builder: tar::Builder::new(Vec::new()), owner: 0 }
    }

    /// The user and the group of the entries that follow.
    pub fn owned_by(self, owner: u64) -> Self {
        Self { owner, ..self }
    }

    pub fn add(mut self, kind: EntryType, name: &str, mode: u32, target: &str, content: &[u8]) -> Self {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_mtime(1_700_000_000);
        header.set_uid(self.owner);
        header.set_gid(self.owner);
        header.set_size(content.len() as u64);
        header.set_cksum();
        self.builder.append(&header, content).unwrap();
        self
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.add(EntryType::Regular, name, 0o644, "", content.as_ref())
    }

    pub fn link(self, name: &str, target: &str) -> Self {
        self.add(EntryType::Symlink, name, 0o777, target, b"")
    }

    pub fn layer(self) -> Layer {
        Layer(self.builder.into_inner().unwrap(), "")
    }
}

/// As Docker's own has it: one static program under many names, with no bash and no C library.
pub fn busybox() -> Layer {
    let archive = Archive::new()
        .add(EntryType::Regular, "bin/busybox", 0o755, "", &std::fs::read("/bin/busybox").unwrap())
        .file("etc/passwd", "root:x:0:0:root:/root:/bin/sh\napp:x:70:70:app:/home/app:/bin/sh\n")
        .file("etc/group", "root:x:0:\napp:x:70:\n");
    let names = run(Command::new("/bin/busybox").arg("--list")).ok();
    let names = names.lines().filter(|name| *name != "busybox");
    names.fold(archive, |all, name| all.add(EntryType::Link, &format!("bin/{name}"), 0o755, "bin/busybox", b"")).layer()
}

/// A Debian root that `scripts/test` has made. It has other versions of Python and Node than the host.
pub fn debian() -> Option<Layer> {
    let archive = std::env::var_os("DEBIAN_IMAGE").map(|path| Layer(std::fs::read(path).unwrap(), ""));
    if archive.is_none() {
        skipped("DEBIAN_IMAGE names no archive. scripts/test makes one");
    }
    archive
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", base16ct::lower::encode_string(&sha256(bytes)))
}

/// The layers that the runner has, and what it has yet to remove.
pub fn stored_layers(server: &Server) -> Vec<String> {
    let entries = std::fs::read_dir(server.setup.path("state/runner/sandboxes/.layers")).into_iter().flatten();
    entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .filter(|name| name != "images.json" && name != "reserve" && !name.starts_with(".freed-"))
        .collect()
}

/// Gives a server a bubblewrap that refuses overlays, as those before 0.11 do.
pub fn without_overlays(setup: Setup) -> Setup {
    let mut setup = setup.for_ordinary_user();
    let script = "#!/bin/sh\ncase \"$*\" in *--overlay*) echo 'bwrap: Unknown option --overlay-src' >&2; exit 1 ;; esac\n\
                  exec /usr/bin/bwrap \"$@\"\n";
    let program = write_program(setup.path("old/bwrap"), script);
    setup.env.push(("PATH".into(), format!("{}:/usr/bin:/bin", program.parent().unwrap().display())));
    setup
}
