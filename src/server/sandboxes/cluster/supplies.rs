//! Sends a new pod its worker, which is the server's own program, and what that needs. So any image will do.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::io::SyncIoBridge;

use super::api::{Cluster, call};
use super::manifests::{ARRIVED, FIRST};
use super::stage::{self, Stage};
use crate::base::portable;
use crate::base::text::one_line;
use crate::protocol::cluster::{SETUP, SUPPLIES, StartPod};
use crate::protocol::error::{Error, Result};
use crate::server::sandboxes::shared_task;

const BUFFER: usize = 128 << 10;
const UPLOAD_TIME: Duration = Duration::from_secs(600);

impl Cluster {
    /// Returns what tar printed. Only the pod's status shows whether the upload has arrived.
    pub(super) async fn send_supplies(self: &Arc<Self>, start: &StartPod, uid: String) -> Result<String> {
        let begin = || {
            let cluster = self.clone();
            let start = start.clone();
            let uid = uid.clone();
            shared_task::spawn(async move {
                let printed = tokio::select! {
                    printed = timeout(UPLOAD_TIME, cluster.upload(&start)) => printed,
                    () = cluster.stops_receiving(&start, &uid) => Ok(Ok(String::new())),
                };
                cluster.uploads.lock().remove(&uid);
                printed.unwrap_or_else(|_| Err(Error::invalid("Its worker and template took too long to upload.")))
            })
        };
        let upload = self.uploads.lock().entry(uid.clone()).or_insert_with(begin).clone();
        upload.await
    }

    /// Completes once the pod no longer waits for its worker. An upload to it would then block, and not fail.
    async fn stops_receiving(&self, start: &StartPod, uid: &str) {
        let is_receiving = |pod: Pod| pod.metadata.uid.as_deref() == Some(uid) && stage::of(&pod) == Stage::Receiving;
        while self.get::<Pod>(&self.name(&start.sandbox)).await.map_or(true, |pod| pod.is_some_and(is_receiving)) {
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
    }

    async fn upload(&self, start: &StartPod) -> Result<String> {
        let _permit = self.upload_permits.acquire().await;
        let script = format!("cd {SUPPLIES} && [ ! -e {ARRIVED} ] && mkdir -p template && exec tar -xf -");
        let options = AttachParams::default().container(FIRST).stdin(true).stdout(false).max_stdin_buf_size(BUFFER);
        let mut tar = call(self.api::<Pod>().exec(&self.name(&start.sandbox), ["sh", "-c", &script], &options)).await?;
        let (Some(input), Some(errors)) = (tar.stdin(), tar.stderr()) else { return Ok(String::new()) };

        let template = start.template.as_ref().and_then(|name| self.owner.sandboxes.templates.get(name));
        let setup = start.setup.clone();
        let template = template.and_then(|template| template.directory.clone());
        // The library's own pipe would leave a writer waiting for ever once the connection has ended.
        let (mut packed, near) = tokio::io::duplex(BUFFER);
        let near = SyncIoBridge::new(near);
        let packing = tokio::task::spawn_blocking(move || pack(near, &setup, template));
        let send = async move {
            let mut input = input;
            // After a failure, tar's output or the pod's status gives the cause.
            let _ = tokio::io::copy(&mut packed, &mut input).await;
            let _ = input.shutdown().await;
            std::future::pending().await
        };
        let mut printed = Vec::new();
        let mut errors = errors.take(500);
        tokio::select! {
            () = send => {}
            _ = errors.read_to_end(&mut printed) => {}
        }
        match packing.await {
            Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::invalid(format!("Its worker or its template cannot be read: {error}.")))
            }
            _ => Ok(one_line(String::from_utf8_lossy(&printed).trim(), 500)),
        }
    }
}

fn pack(output: impl io::Write, setup: &str, template: Option<PathBuf>) -> io::Result<()> {
    let mut archive = tar::Builder::new(output);
    archive.follow_symlinks(false);
    archive.mode(tar::HeaderMode::Deterministic);
    let header = |size| {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o755);
        header.set_mtime(1);
        header
    };
    let worker = Path::new(portable::DIRECTORY).strip_prefix(SUPPLIES).map_err(io::Error::other)?;
    for (name, file) in portable::files()? {
        archive.append_data(&mut header(file.metadata()?.len()), worker.join(name), file)?;
    }
    if let Some(directory) = template.filter(|directory| directory.exists()) {
        archive.append_dir_all("template", directory.canonicalize()?)?;
    }
    archive.append_data(&mut header(setup.len() as u64), SETUP, setup.as_bytes())?;
    archive.append_data(&mut header(0), ARRIVED, io::empty())?;
    archive.finish()
}
