//! The SQLite database in the state directory. The server and its commands share it.

mod reserve;
mod waiting;

use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use parking_lot::Mutex;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior};
use rusqlite_migration::{M, MigrationDefinitionError, Migrations};
use rustix::fs::Access;

use crate::base::fs::create_private_directory;
use crate::server::config::DATABASE_FILE;
use crate::server::config::values::PublicUrl;

pub use waiting::Stop;

/// The setting that holds the origin at which the server last ran, for the commands that run beside it.
pub const PUBLIC_URL: &str = "public_url";
pub const PAUSED: &str = "paused";
pub type Result<T> = rusqlite::Result<T>;

/// Released migrations never change. Add a file.
const MIGRATIONS: &[M<'_>] =
    &[M::up(include_str!("001.sql")), M::up(include_str!("002.sql")), M::up(include_str!("003.sql"))];

#[derive(Clone)]
pub struct Store {
    path: PathBuf,
    pub reserve: reserve::DatabaseReserve,
    pub waiting: waiting::WaitingStops,
    reader: Arc<Mutex<Connection>>,
    /// One for the whole process. Two would wait for each other by sleeping, and a flood could starve the trail.
    writer: Arc<Mutex<Connection>>,
    /// Requests wait here rather than on a thread, so one whose client has gone leaves the queue.
    queue: Arc<tokio::sync::Mutex<()>>,
}

impl Store {
    pub fn open(directory: &Path) -> anyhow::Result<Self> {
        let path = directory.join(DATABASE_FILE);
        let reserve = reserve::DatabaseReserve::new(directory);
        let open = || {
            std::fs::create_dir_all(directory.parent().unwrap_or(directory))?;
            create_private_directory(directory)?;
            // Two first starts at once would race to migrate.
            let locked = std::fs::File::open(directory)?;
            locked.lock()?;
            // SQLite gives its side files the database's mode. Closing a descriptor drops a process's
            // locks on the file, so one that exists is not opened here.
            match std::fs::File::options().write(true).create_new(true).mode(0o600).open(&path) {
                Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => return Err(error.into()),
                _ => {}
            }
            // SQLite would not say why.
            rustix::fs::access(&path, Access::READ_OK | Access::WRITE_OK)
                .context("this user may not read and write it. Make the server's user its owner, with mode 600")?;
            // The first connection makes the side files.
            let mut writer = reserve.draw_on(|_| {
                let writer = connect(&path)?;
                writer.pragma_update(None, "journal_mode", "WAL").map(|()| writer)
            })?;
            Migrations::from_slice(MIGRATIONS).to_latest(&mut writer).map_err(|error| match error {
                rusqlite_migration::Error::MigrationDefinition(MigrationDefinitionError::DatabaseTooFarAhead) => {
                    anyhow!("a newer mcp-sandbox wrote it. Upgrade again, or restore a backup.")
                }
                error => error.into(),
            })?;
            // Or the log would keep the largest size that it ever had.
            writer.pragma_update(None, "journal_size_limit", 8 << 20)?;
            anyhow::Ok((connect(&path)?, writer))
        };
        let (reader, writer) = open().with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self {
            path,
            reserve,
            waiting: waiting::WaitingStops::new(directory),
            reader: Arc::new(reader.into()),
            writer: Arc::new(writer.into()),
            queue: Arc::default(),
        })
    }

    /// Sets aside what the server needs on a full disk.
    pub fn refill_reserves(&self) {
        self.reserve.refill();
        if let Err(error) = self.waiting.make_spares() {
            // The next tick tries again, so this is no warning.
            tracing::debug!("not all spare files are there: {error}");
        }
    }

    pub fn connect(&self) -> Result<Connection> {
        connect(&self.path)
    }

    /// Runs a read that may take long. It gets a connection and a thread of its own.
    pub async fn search<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let path = self.path.clone();
        Ok(tokio::task::spawn_blocking(move || query(&connect(&path)?)).await??)
    }

    /// Runs a short lookup, which in WAL mode never waits for a writer.
    pub fn read<T>(&self, query: impl FnOnce(&Connection) -> T) -> T {
        query(&self.reader.lock())
    }

    /// Where the HTTP server runs, or last ran.
    pub fn public_url(&self) -> Option<PublicUrl> {
        self.read(|db| setting(db, PUBLIC_URL)).ok()??.parse().ok()
    }

    /// The switch is here so that it binds `stdio` too, and outlasts a restart. If it cannot be read, assume so.
    pub fn is_paused(&self) -> bool {
        // In this order, a stop that moves into the database meanwhile is seen in one of the two.
        self.waiting.has(&Stop::Pause)
            || self.read(|db| setting(db, PAUSED)).map_or(true, |paused| paused.is_some_and(|paused| paused == "yes"))
    }

    /// Whether the owner has revoked this client, and the database does not say so yet.
    pub fn is_being_revoked(&self, client: &str) -> bool {
        self.waiting.has(&Stop::client(client))
    }

    /// Runs `change` in a transaction, which is on disk when this returns. `Err` rolls it back.
    pub async fn write<T: Send + 'static>(
        &self,
        change: impl Fn(&Connection) -> Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let store = self.clone();
        let permit = self.queue.clone().lock_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            let mut writer = store.writer.lock();
            // A token that was handed out must survive a power cut.
            writer.pragma_update(None, "synchronous", "FULL")?;
            let result = store.transact(&mut writer, change);
            writer.pragma_update(None, "synchronous", "NORMAL").and(result)
        });
        done.await?.context("cannot write to the database")
    }

    /// Writes on this thread, without waiting for the disk. The change survives a crash of the process.
    pub fn write_unsynced<T>(&self, change: impl Fn(&Connection) -> Result<T>) -> Result<T> {
        self.transact(&mut self.writer.lock(), change)
    }

    fn transact<T>(&self, writer: &mut Connection, change: impl Fn(&Connection) -> Result<T>) -> Result<T> {
        self.reserve.draw_on(|is_repeat| {
            if is_repeat {
                // Once the log has been copied into the database, it is reused. Without room for that, it only grows.
                writer.execute_batch("PRAGMA wal_checkpoint(PASSIVE)")?;
            }
            let transaction = writer.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let result = change(&transaction)?;
            transaction.commit().map(|()| result)
        })
    }
}

fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(Duration::from_secs(5))?;
    // Or SQLite would plan a cached statement afresh for each value that is bound to it.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    connection.execute_batch("PRAGMA foreign_keys = ON; PRAGMA synchronous = NORMAL;")?;
    Ok(connection)
}

pub fn setting(db: &Connection, key: &str) -> Result<Option<String>> {
    db.prepare_cached("SELECT value FROM settings WHERE key = ?")?.query_row([key], |row| row.get(0)).optional()
}

pub fn set(db: &Connection, key: &str, value: &str) -> Result<()> {
    db.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", [key, value]).map(drop)
}

#[cfg(test)]
pub fn in_memory() -> Connection {
    let mut db = connect(Path::new(":memory:")).unwrap();
    Migrations::from_slice(MIGRATIONS).to_latest(&mut db).unwrap();
    db
}
