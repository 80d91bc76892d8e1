//! Makes a set of wheels. Each is installed once, and alone, so that none can change another set's files.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use super::cache;
use crate::base::crypto::sha256;
use crate::base::encoding::hex;
use crate::protocol::error::Result;
use crate::protocol::packages::{Fetch, SetId};
use crate::worker::jobs::Task;
use crate::worker::packages::interpreter::{Interpreter, files_in, wheel_parts};
use crate::worker::packages::tree::{self, cannot_store, on_disk};

/// Makes the set, and returns the text for the install log.
pub async fn make(task: &Task, interpreter: &Interpreter, request: &Fetch, set: &SetId) -> Result<String> {
    let scratch = cache::scratch()?;
    let pip = |subcommand| {
        let mut pip =
            interpreter.pip_by(["-c", include_str!("pip_without_subprocesses.py")], subcommand, scratch.path());
        pip.args(["--quiet", "--only-binary=:all:"]).env("TMPDIR", scratch.path());
        pip
    };
    let mut download = pip("download");
    download.args(request.is_resolved.then_some("--no-deps")).args(["--dest", "files", "--"]).args(&request.packages);
    task.step(download).await?;

    let tree = scratch.path().join("set");
    let mut wheels = Vec::new();
    let mut log = "Successfully installed".to_owned();
    for file in files_in(&scratch.path().join("files")).map_err(cannot_store)? {
        let (name, version) = wheel_parts(&file).unwrap_or_default();
        log += &format!(" {name}-{version}");
        let key = key(&interpreter.id, file.clone()).await?;
        let new = (!cache::wheel(&key).exists()).then(|| scratch.path().join(&key));
        if let Some(new) = &new {
            // Byte code is made now, since no sandbox can write it here.
            let mut install = pip("install");
            install.args(["--no-deps", "--no-index", "--no-warn-script-location", "--target"]).arg(new).arg(&file);
            task.step(install).await?;
        }
        tree::link(new.clone().unwrap_or_else(|| cache::wheel(&key)), tree.clone()).await?;
        wheels.push((key, new));
    }
    cache::publish(set, &tree, wheels).await?;
    Ok(log + "\n")
}

/// A wheel's key in the cache. It hashes the content and not the name, since a private index can replace a file.
async fn key(interpreter: &str, wheel: PathBuf) -> Result<String> {
    let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
    hash.update(&sha256(interpreter));
    on_disk(move || {
        let mut file = BufReader::with_capacity(256 << 10, File::open(wheel)?);
        while let bytes @ [_, ..] = file.fill_buf()? {
            hash.update(bytes);
            let length = bytes.len();
            file.consume(length);
        }
        Ok(hex(hash.finish().as_ref()))
    })
    .await
}
