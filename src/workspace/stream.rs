//! A file or a port inside a workspace, reached through its worker. The server opens neither itself.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::{Place, Workspaces};
use crate::wire::work::{Opened, Source, StreamWork, Work};

const PIECE: usize = 512 << 10;

/// Closed when it is dropped. An upload that was not kept then leaves nothing.
pub struct Stream {
    workspaces: Workspaces,
    place: Place,
    pub opened: Opened,
    closed: bool,
}

impl Stream {
    pub async fn open(workspaces: &Workspaces, place: &Place, source: Source) -> Result<Self, String> {
        Ok(Self {
            opened: workspaces.work(place, &Work::Open(source)).await?,
            workspaces: workspaces.clone(),
            place: place.clone(),
            closed: false,
        })
    }

    /// `None` at the end.
    pub async fn read(&self) -> Result<Option<Vec<u8>>, String> {
        loop {
            match self.ask(StreamWork::Read).await? {
                Some(piece) if piece.is_empty() => {}
                piece => {
                    return piece.map(|piece| STANDARD.decode(piece).map_err(|error| error.to_string())).transpose();
                }
            }
        }
    }

    pub async fn write(&self, bytes: &[u8]) -> Result<(), String> {
        for piece in bytes.chunks(PIECE) {
            self.ask(StreamWork::Write(STANDARD.encode(piece))).await?;
        }
        Ok(())
    }

    pub async fn close(self) {
        let _ = self.end(false).await;
    }

    /// Puts an upload in its place.
    pub async fn keep(self) -> Result<(), String> {
        self.end(true).await
    }

    async fn end(mut self, keep: bool) -> Result<(), String> {
        self.ask(StreamWork::Close { keep }).await?;
        self.closed = true;
        Ok(())
    }

    async fn ask(&self, work: StreamWork) -> Result<Option<String>, String> {
        self.workspaces.work(&self.place, &Work::Stream(self.opened.id, work)).await
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.closed {
            return;
        }
        let (workspaces, place) = (self.workspaces.clone(), self.place.clone());
        let close = Work::Stream(self.opened.id, StreamWork::Close { keep: false });
        tokio::spawn(async move { workspaces.work::<Option<String>>(&place, &close).await });
    }
}
