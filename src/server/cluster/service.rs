//! Answers the runner's requests about the cluster.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use tokio::sync::{Semaphore, watch};

use super::api::Cluster;
use crate::protocol::cluster::{ClusterRequest, CopyClaim, ListPods, PodNews, RemoveClaims, RemovePod, StartPod};
use crate::protocol::error::Result;
use crate::protocol::request::Request;
use crate::protocol::stream::{Message, Stream};
use crate::server::deadline::Deadline;
use crate::server::runner_client::Runner;

/// More than the most sandboxes, each with its connection and one request.
const MAX_STREAMS: usize = 4096;

impl Cluster {
    pub async fn serve(self: Arc<Self>, runner: Arc<Runner>) {
        let streams = Arc::new(Semaphore::new(MAX_STREAMS));
        while let Ok(permit) = streams.clone().acquire_owned().await
            && let Some(stream) = runner.cluster.accept().await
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
            ClusterRequest::StartPod(start) => drop(Box::pin(self.lead_to_worker(start, stream)).await),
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

    /// Returns when either side has gone.
    async fn lead_to_worker(self: &Arc<Self>, start: StartPod, mut stream: Stream) -> Option<()> {
        let (progress, mut news) = watch::channel(String::new());
        let (mut starting, mut told) = (Box::pin(self.start(&start, &progress)), String::new());
        let started = loop {
            tokio::select! {
                started = &mut starting => break started,
                () = stream.writer.abandoned() => return None,
                _ = news.changed() => {
                    let latest = news.borrow_and_update().clone();
                    if latest != std::mem::replace(&mut told, latest.clone()) {
                        stream.proceed::<StartPod>(PodNews::Progress(latest)).ok()?;
                    }
                }
            }
        };
        drop(starting);
        let (mut pipes, facts) = match started {
            Ok(Ok(connected)) => connected,
            other => {
                reply::<StartPod>(other.map(|failed| PodNews::Failed(failed.err().unwrap_or_default())), stream).await;
                return None;
            }
        };
        drop(start);
        stream.proceed::<StartPod>(PodNews::Connected(facts)).ok()?;
        let (mut from_runner, mut to_runner) = tokio::io::split(stream);
        tokio::select! {
            _ = tokio::io::copy(&mut from_runner, &mut pipes.input) => None,
            _ = tokio::io::copy(&mut pipes.output, &mut to_runner) => None,
        }
    }
}

/// On this end of the connection, a stream that is dropped before the runner's side has ended would lose its reply.
async fn reply<R: Request>(reply: Result<R::Reply>, mut stream: Stream) {
    if Message::encode(&reply).and_then(|message| stream.writer.send_last(message)).is_ok() {
        stream.linger().await;
    }
}
