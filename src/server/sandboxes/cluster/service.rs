//! Answers the runner's requests about the cluster.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use tokio::sync::{Semaphore, watch};

use super::api::Cluster;
use super::start::Outcome;
use crate::protocol::cluster::{ClusterRequest, CopyClaim, ListPods, PodNews, RemoveClaims, RemovePod, StartPod};
use crate::protocol::error::Result;
use crate::protocol::request::Request;
use crate::protocol::stream::{Message, Stream};
use crate::server::limits::deadline::Deadline;
use crate::server::workspaces::runner::client::Runner;

/// More than the most sandboxes, each with its connection and one request.
const MAX_STREAMS: usize = 4096;

impl Cluster {
    pub async fn serve(self: Arc<Self>, runner: Arc<Runner>) {
        let streams = Arc::new(Semaphore::new(MAX_STREAMS));
        while let Ok(permit) = streams.clone().acquire_owned().await
            && let Some(stream) = runner.cluster().accept().await
        {
            let cluster = self.clone();
            tokio::spawn(async move {
                cluster.answer(stream).await;
                drop(permit);
            });
        }
    }

    async fn answer(self: &Arc<Self>, mut stream: Stream) {
        let Some(Ok(request)) = Deadline::usual().limit(stream.request()).await else { return };
        match request {
            ClusterRequest::StartPod(start) => Box::pin(self.start_and_relay(start, stream)).await,
            ClusterRequest::ListPods(ListPods) => reply::<ListPods>(Box::pin(self.list_pods()).await, stream).await,
            ClusterRequest::RemovePod(RemovePod { sandbox, uid }) => {
                reply::<RemovePod>(Box::pin(self.delete::<Pod>(&self.name(&sandbox), uid)).await, stream).await;
            }
            ClusterRequest::CopyClaim(copy) => {
                let copied = Box::pin(self.copy_claim(&copy, stream.writer.abandoned())).await;
                reply::<CopyClaim>(copied, stream).await;
            }
            ClusterRequest::RemoveClaims(remove) => {
                reply::<RemoveClaims>(Box::pin(self.remove_claims(&remove)).await, stream).await;
            }
        }
    }

    /// Starts the pod, and then passes bytes on between the runner and the worker, until either has gone.
    async fn start_and_relay(self: &Arc<Self>, request: StartPod, mut stream: Stream) {
        let Some(started) = self.start_with_progress(request, &mut stream).await else { return };
        let (mut pipes, facts) = match started {
            Ok(Outcome::Connected(pipes, facts)) => (pipes, facts),
            Ok(Outcome::Failed(why)) => return reply::<StartPod>(Ok(PodNews::Failed(why)), stream).await,
            Err(error) => return reply::<StartPod>(Err(error), stream).await,
        };
        if stream.proceed::<StartPod>(PodNews::Connected(facts)).is_err() {
            return;
        }
        let (mut from_runner, mut to_runner) = tokio::io::split(stream);
        // However it ends, the runner sees that and connects again.
        tokio::select! {
            _ = tokio::io::copy(&mut from_runner, &mut pipes.input) => {}
            _ = tokio::io::copy(&mut pipes.output, &mut to_runner) => {}
        }
    }

    /// Sends each change of progress to the runner. Returns `None` if the runner no longer waits.
    async fn start_with_progress(self: &Arc<Self>, request: StartPod, stream: &mut Stream) -> Option<Result<Outcome>> {
        let (sender, mut progress) = watch::channel(String::new());
        let mut starting = Box::pin(self.start(&request, &sender));
        loop {
            tokio::select! {
                started = &mut starting => return Some(started),
                () = stream.writer.abandoned() => return None,
                _ = progress.changed() => {
                    let latest = progress.borrow_and_update().clone();
                    stream.proceed::<StartPod>(PodNews::Progress(latest)).ok()?;
                }
            }
        }
    }
}

/// Unlike [`Stream::answer`], this waits for the runner to end its side. A stream that the server drops before that
/// is reset, which would lose the reply.
async fn reply<R: Request>(reply: Result<R::Reply>, mut stream: Stream) {
    if Message::encode(&reply).and_then(|message| stream.writer.send_last(message)).is_ok() {
        stream.linger().await;
    }
}
