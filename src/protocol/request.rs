//! Requests and their replies. Each exchange has a stream of its own, on which a reply is a JSON `Result`.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connection::Connection;
use super::error::{Error, Result};
use super::stream::{Message, Stream};

pub const MAX_REQUEST: usize = 40 << 20;
pub const MAX_REPLY: usize = 8 << 20;
/// How long a request waits before the other side is pinged.
const PING_INTERVAL: Duration = Duration::from_secs(2);
/// A part that answers no ping for this long is replaced. That ends its jobs, so it is generous.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

pub trait Request: Serialize + Sync {
    type Reply: Serialize + DeserializeOwned;
    const NAME: &'static str;

    /// Whether it is safe to send again when its reply was lost.
    fn is_repeatable(&self) -> bool;

    fn encode(&self) -> Result<Message> {
        let message = Message::encode(&BTreeMap::from([(Self::NAME, self)]))
            .map_err(|error| Error::invalid(format!("The request cannot be sent: {error}")))?;
        if message.json().len() > MAX_REQUEST {
            return Err(Error::invalid(format!("The request is over {} MiB. Send it in parts.", MAX_REQUEST >> 20)));
        }
        Ok(message)
    }
}

/// Implements [`Request`] for each type of a table, and makes the enum into which a receiver parses them.
macro_rules! requests {
    ($(#[$doc:meta])* $name:ident { $($request:ident($this:pat) -> $reply:ty { repeatable: $repeatable:expr })* }) => {
        $(#[$doc])*
        #[derive(serde::Deserialize)]
        pub enum $name {
            $($request($request),)*
        }

        $(impl $crate::protocol::request::Request for $request {
            type Reply = $reply;
            const NAME: &'static str = stringify!($request);

            fn is_repeatable(&self) -> bool {
                let $this = self;
                $repeatable
            }
        })*
    };
}
pub(super) use requests;

impl Connection {
    /// Makes a request that has nothing but its reply. The caller sets the time limit.
    pub async fn call<R: Request>(&self, request: &R) -> Result<R::Reply> {
        let mut stream = self.open().await.map_err(broken)?;
        stream.writer.send_last(request.encode()?).map_err(broken)?;
        stream.reply_to::<R>().await
    }

    /// Completes only if the other side has stopped answering. `before_ping` can try to wake it.
    pub async fn unresponsive(&self, ping: &impl Request, before_ping: impl Fn()) {
        loop {
            tokio::time::sleep(PING_INTERVAL).await;
            before_ping();
            if !matches!(tokio::time::timeout(ANSWER_TIMEOUT, self.call(ping)).await, Ok(Ok(_))) {
                return;
            }
        }
    }
}

impl Message {
    pub fn reply_to<R: Request>(&self) -> Result<R::Reply> {
        let nonsense = "The workspace sent a reply that makes no sense. Check what happened before you repeat this.";
        self.decode().unwrap_or_else(|_| Err(Error::internal(nonsense)))
    }
}

impl Stream {
    /// Reads a request into the enum of its receiver.
    pub async fn request<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.reader
            .receive(MAX_REQUEST)
            .await
            .map_err(broken)?
            .decode()
            .map_err(|error| Error::internal(format!("The request is not understood: {error}")))
    }

    pub async fn reply_to<R: Request>(&mut self) -> Result<R::Reply> {
        self.reader.receive(MAX_REPLY).await.map_err(broken)?.reply_to::<R>()
    }

    /// Sends the reply, and ends the exchange.
    pub fn answer<R: Request>(self, reply: Result<R::Reply>) {
        self.end_with(&reply);
    }

    /// Ends the exchange with an error, whatever the request was.
    pub fn refuse(self, error: Error) {
        self.end_with(&Err::<(), _>(error));
    }

    /// Sends a reply after which the stream goes on.
    pub fn proceed<R: Request>(&mut self, reply: R::Reply) -> io::Result<()> {
        self.writer.send(Message::encode(&Ok::<_, Error>(reply))?)
    }

    fn end_with<T: Serialize>(mut self, reply: &Result<T>) {
        // A reply that cannot be sent is dropped with its stream. If the caller is still there, it sees the reset.
        if let Ok(message) = Message::encode(reply)
            && message.json().len() <= MAX_REPLY
        {
            // It fails only if the caller has reset the stream or the connection has gone, so nobody is left to tell.
            let _ = self.writer.send_last(message);
        }
    }
}

/// What a failed stream means to the caller.
pub fn broken(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::ConnectionReset => {
            Error::internal("The workspace broke the request off. Check what happened before you repeat it.")
        }
        _ => lost(),
    }
}

pub fn lost() -> Error {
    Error::outcome_unknown(
        "The workspace's worker was lost in mid-call, so the outcome is unknown. \
         A new one starts with the next call: check before you repeat this one.",
    )
}
