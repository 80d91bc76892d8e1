//! Messages to the owner's phone: a plain POST, as ntfy takes it. Nothing waits for one to be sent.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use url::Url;

use crate::base::time::{Time, now};
use crate::base::toml::read_text;
use crate::server::config::Config;
use crate::server::config::values::is_loopback;
use crate::server::http::client::shared_client;
use crate::server::redact::Redactor;
use crate::server::store::Store;

/// How many messages may be in flight, or waiting for another try.
const MAX_UNSENT: usize = 32;
const SEND_TIME: Duration = Duration::from_secs(10);
/// The seconds before each try.
const PAUSES: [u64; 4] = [0, 2, 20, 120];

/// A message must hold no secret and no command's output, since a third party may carry it.
pub struct Message {
    pub title: &'static str,
    pub text: String,
    /// The path of the owner's page that it links to.
    pub path: String,
}

#[derive(Clone)]
pub struct Notifier {
    url: Option<Url>,
    store: Store,
    unsent: Arc<Semaphore>,
    failures: Arc<Mutex<Failures>>,
}

#[derive(Default)]
struct Failures {
    /// Why the last try failed, if it did.
    failure: Option<String>,
    /// Messages that were given up, and when the last one was.
    lost: usize,
    last_lost: Time,
}

impl Notifier {
    pub fn open(config: &Config, store: &Store, redactor: &Redactor) -> anyhow::Result<Self> {
        let url = config.notify.url_file.as_deref().map(read_url).transpose()?;
        if let Some(url) = &url {
            redactor.add(url.as_str());
        }
        Ok(Self { url, store: store.clone(), unsent: Arc::new(Semaphore::new(MAX_UNSENT)), failures: Arc::default() })
    }

    /// Why the last try failed, if it did.
    pub fn failure(&self) -> Option<String> {
        self.failures.lock().failure.clone()
    }

    /// How many messages were given up. The count starts again once a day has passed without a loss.
    pub fn lost(&self, now: Time) -> usize {
        self.failures.lock().lost(now)
    }

    fn give_up(&self, message: &Message) {
        tracing::warn!("this message to the owner is given up: {}", message.text);
        let mut failures = self.failures.lock();
        let now = now();
        failures.lost = failures.lost(now) + 1;
        failures.last_lost = now;
    }

    pub fn send(&self, message: Message) {
        if self.url.is_none() {
            return;
        }
        let Ok(permit) = self.unsent.clone().try_acquire_owned() else {
            return self.give_up(&message);
        };
        let notifier = self.clone();
        tokio::spawn(async move {
            let _permit = permit;
            for pause in PAUSES {
                tokio::time::sleep(Duration::from_secs(pause)).await;
                let failure = notifier.post(&message).await.err().map(|error| format!("{error:#}"));
                notifier.failures.lock().failure.clone_from(&failure);
                let Some(failure) = failure else { return };
                tracing::warn!("a message to the owner was not sent: {failure}");
            }
            notifier.give_up(&message);
        });
    }

    /// Makes one attempt to send a message. The error leaves out the URL, which is a secret.
    pub async fn post(&self, Message { title, text, path }: &Message) -> anyhow::Result<()> {
        let url = self.url.clone().context("notify.url_file is not set")?;
        let mut request = shared_client()?.post(url).timeout(SEND_TIME).header("title", *title);
        let mut body = text.clone();
        if let Some(public) = self.store.public_url() {
            request = request.header("click", format!("{}{path}", public.origin));
            body += &format!("\n{}{path}", public.origin);
        }
        let request = request.header("content-type", "text/plain; charset=utf-8").body(body);
        let status = request.send().await.map_err(reqwest::Error::without_url)?.status();
        ensure!(status.is_success(), "the URL in notify.url_file answers {status}");
        Ok(())
    }
}

impl Failures {
    fn lost(&self, now: Time) -> usize {
        if now - self.last_lost < 86_400 { self.lost } else { 0 }
    }
}

pub fn read_url(file: &Path) -> anyhow::Result<Url> {
    let text = read_text(file)?;
    let file = file.display();
    let url = if text.trim().contains(char::is_whitespace) { None } else { Url::parse(text.trim()).ok() };
    match url {
        Some(url) if url.scheme() == "https" || (url.scheme() == "http" && is_loopback(&url)) => Ok(url),
        Some(url) if url.scheme() == "http" => {
            bail!("{file} has a plain http URL, which only loopback may have. Use https.")
        }
        _ => bail!("{file} must hold one URL and nothing else, such as https://ntfy.example.com/TOPIC"),
    }
}
