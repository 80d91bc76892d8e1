//! Has the kernel kill a job for lack of memory before it kills the worker, which would end all jobs.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

const FOR_JOBS: i32 = 500;

/// The worker's `oom_score_adj`, and its usual value.
static OWN: OnceLock<(File, i32)> = OnceLock::new();

/// Call it while the worker is still dumpable: after that, only root can open the file.
pub fn init() -> io::Result<()> {
    let file = File::options().read(true).write(true).open("/proc/self/oom_score_adj")?;
    let usual = io::read_to_string(&file)?.trim().parse().map_err(io::Error::other)?;
    OWN.get_or_init(|| (file, usual));
    Ok(())
}

/// Raises the worker's own score while `spawn` runs, so that the child inherits it.
pub fn raised<T>(spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let Some((file, usual)) = OWN.get() else { return spawn() };
    file.write_at(FOR_JOBS.max(*usual).to_string().as_bytes(), 0)?;
    let child = spawn();
    file.write_at(usual.to_string().as_bytes(), 0)?;
    child
}
