//! Queues the requests for sets, and makes each set once.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore};

use super::index::Index;
use super::{cache, npm, pip};
use crate::base::json::to_json;
use crate::base::time::now;
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::packages::{Ecosystem, Fetch, Fetched, ServeIndex, SetId, TidyCache};
use crate::protocol::stream::Stream;
use crate::worker::jobs::{Jobs, Task, exited};
use crate::worker::packages::interpreter::Interpreter;
use crate::worker::packages::tree::{cannot_store, on_disk};

/// More would not fit the installer's memory.
const MAX_AT_ONCE: u32 = 3;
const MAX_WAITING: usize = 500;
const FETCH_TIME: Duration = Duration::from_secs(600);

pub struct Installer {
    jobs: Arc<Jobs>,
    opened: OnceCell<()>,
    waiting: Semaphore,
    running: Semaphore,
    /// A lock for each set that is being made, so that further requests for it wait for the first.
    making: Mutex<HashMap<SetId, Weak<tokio::sync::Mutex<()>>>>,
    tidying: tokio::sync::Mutex<()>,
    index: OnceCell<Arc<Index>>,
}

impl Installer {
    pub fn new(jobs: Arc<Jobs>) -> Self {
        Self {
            jobs,
            opened: OnceCell::new(),
            waiting: Semaphore::new(MAX_WAITING),
            running: Semaphore::new(MAX_AT_ONCE as usize),
            making: Mutex::default(),
            tidying: Default::default(),
            index: OnceCell::new(),
        }
    }

    /// A request leaves the queue when its sender has gone. Once it has begun, it goes on: it is likely to come again.
    pub async fn fetch(&self, mut request: Fetch, mut stream: Stream) {
        let fetched = async {
            request.ecosystem.check(&request.packages)?;
            request.packages.sort();
            let Some(theirs) = &request.interpreter else { return self.check_registry(&request).await.map(|()| None) };
            let interpreter = Interpreter::find(request.ecosystem)?;
            if request.ecosystem == Ecosystem::Python && interpreter.id != *theirs {
                return Ok(None);
            }
            self.opened.get_or_try_init(async || cache::open().map_err(cannot_store)).await?;
            // With the day in it, a range of versions is looked up again daily.
            let day = now() / 86_400;
            let set = SetId::of(&to_json(&(&interpreter.id, day, &request.packages, request.is_resolved)));
            let making = self.lock_for(&set);
            let _permit = tokio::select! {
                permit = self.acquire(&set, &making) => match permit? {
                    Some(permit) => permit,
                    None => return Ok(Some(Fetched { set, log: None })),
                },
                () = stream.writer.abandoned() => return Ok(None),
            };
            let log = self.make(&request, &interpreter, &set).await?;
            Ok(Some(Fetched { set, log: Some(log) }))
        };
        let fetched = fetched.await;
        stream.answer::<Fetch>(fetched);
    }

    pub async fn serve_index(&self, mut stream: Stream) {
        match self.index().await {
            Ok(index) if stream.proceed::<ServeIndex>(()).is_ok() => index.clone().serve(stream).await,
            Ok(_) => {}
            Err(error) => stream.refuse(error),
        }
    }

    pub async fn tidy(&self, TidyCache(in_use): TidyCache) -> Result<()> {
        cache::discard_sets(&in_use).map_err(cannot_store)?;
        let _tidying = self.tidying.lock().await;
        // If a fetch is running, this is skipped. Another tidying follows the last fetch.
        if let Ok(_all_permits) = self.running.try_acquire_many(MAX_AT_ONCE) {
            on_disk(cache::discard_parts).await?;
        }
        on_disk(cache::empty_trash).await
    }

    /// Waits for the set's lock and for a permit to run. Returns `None` if the cache has the set, at once or by then.
    async fn acquire<'a>(
        &'a self,
        set: &SetId,
        making: &'a tokio::sync::Mutex<()>,
    ) -> Result<Option<impl Sized + use<'a>>> {
        if cache::touch(set) {
            return Ok(None);
        }
        let full = || Error::retry_after(60, format!("{MAX_WAITING} installs are waiting, which is the limit."));
        let _waiting = self.waiting.try_acquire().map_err(|_| full())?;
        let making = making.lock().await;
        if cache::touch(set) {
            return Ok(None);
        }
        Ok(Some((making, self.running.acquire().await.map_err(|_| full())?)))
    }

    async fn index(&self) -> Result<&Arc<Index>> {
        self.index.get_or_try_init(async || Index::new(self.jobs.clone())).await
    }

    async fn check_registry(&self, Fetch { ecosystem, packages, .. }: &Fetch) -> Result<()> {
        let Some(package) = packages.first() else { return Ok(()) };
        self.index().await?.check(*ecosystem, &ecosystem.normal_name(package)).await
    }

    fn lock_for(&self, set: &SetId) -> Arc<tokio::sync::Mutex<()>> {
        let mut all = self.making.lock();
        all.retain(|_, making| making.strong_count() > 0);
        let making = all.get(set).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(set.clone(), Arc::downgrade(&making));
        making
    }

    /// Makes the set, and returns the text for the install log.
    async fn make(&self, request: &Fetch, interpreter: &Interpreter, set: &SetId) -> Result<String> {
        let task = Task::new(&self.jobs, "fetch")?;
        task.limit(FETCH_TIME);
        let log = match request.ecosystem {
            Ecosystem::Node => npm::make(&task, &request.packages, set).await,
            Ecosystem::Python => pip::make(&task, interpreter, request, set).await,
        };
        task.end(exited(log.is_err().into()));
        if request.ecosystem == Ecosystem::Python && log.as_ref().is_err_and(|error| error.kind == Kind::Invalid) {
            self.check_registry(request).await?;
        }
        log
    }
}
