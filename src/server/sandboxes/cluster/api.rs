//! The connection to the API server, and the names by which this server knows its own objects.

use std::collections::{HashMap, HashSet};
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use k8s_openapi::NamespaceResourceScope;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::client::ConfigExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Resource};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder};

use crate::base::crypto::{random, use_ring_for_tls};
use crate::base::encoding::hex;
use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxId;
use crate::server::limits::semaphores::Semaphores;
use crate::server::sandboxes::settings::Settings;
use crate::server::sandboxes::settings::kubernetes::Kubernetes;
use crate::server::sandboxes::shared_task::SharedTask;
use crate::server::store::{self, Store};

pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const SERVER: &str = "mcp-sandbox/server";
pub const SANDBOX: &str = "mcp-sandbox/sandbox";
/// Annotations: a sandbox's name; on a pod, the version of its worker's protocol; on a claim, its image with the digest.
pub const NAME: &str = "mcp-sandbox/name";
pub const PROTOCOL: &str = "mcp-sandbox/protocol";
pub const IMAGE: &str = "mcp-sandbox/image";
/// The time limit for one request to the API server.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const FREE_QUOTA: &str = " Stop or delete a sandbox, or delete a snapshot. A restore needs a spare claim too.";
const MAX_UPLOADS: usize = 4;
const ID_SETTING: &str = "cluster_id";

pub struct Cluster {
    pub client: Client,
    /// All of the owner's settings for sandboxes.
    pub owner: Arc<Settings>,
    /// Tells this server's objects from those of others in the namespace. It is kept in the database.
    pub id: String,
    /// The pods that copy a claim now, by name.
    pub copying: Mutex<HashSet<String>>,
    /// Limits how many workers are uploaded at once, since each upload takes a thread.
    pub upload_permits: Semaphore,
    /// The uploads under way, by the pod's uid. Each outlasts the call that began it.
    pub uploads: Mutex<HashMap<String, SharedTask<String>>>,
    /// Copies take turns, by the claim that is being copied.
    pub copy_turns: Semaphores,
    pub settings: Kubernetes,
}

/// A kind of object in the namespace.
pub trait Object:
    Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned
{
}
impl<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned>
    Object for K
{
}

/// The client connects only when it is used.
pub async fn client(settings: &Kubernetes) -> anyhow::Result<Client> {
    use_ring_for_tls();
    let config = match &settings.kubeconfig_file {
        Some(file) => {
            let read = async {
                let options = KubeConfigOptions::default();
                anyhow::Ok(kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?)
            };
            // The causes below the first can quote the file.
            read.await.map_err(|error| {
                let cause = error.to_string();
                let first = cause.split([':', '\n']).next().unwrap_or_default();
                anyhow::anyhow!("{} is not a usable kubeconfig: {first}. Try it with kubectl.", file.display())
            })?
        }
        None => kube::Config::incluster()
            .ok()
            .context("the server is in no pod with a service account, so set sandboxes.kubernetes.kubeconfig_file")?,
    };
    anyhow::ensure!(config.proxy_url.is_none(), "the cluster cannot be reached through a proxy. Remove its proxy-url.");
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    // The library's own client leaves Nagle's algorithm on, which would add 40 ms to a call.
    connector.set_nodelay(true);
    let connector = config.rustls_https_connector_with_connector(connector)?;
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector));
    Ok(Client::new(service, &settings.namespace))
}

impl Cluster {
    pub async fn open(owner: &Arc<Settings>, store: &Store) -> anyhow::Result<Option<Arc<Self>>> {
        let Some(settings) = owner.sandboxes.kubernetes.clone() else { return Ok(None) };
        let id = store.write(|db| match store::setting(db, ID_SETTING)? {
            Some(id) => Ok(id),
            None => {
                let id = hex(&random::<4>());
                store::set(db, ID_SETTING, &id)?;
                Ok(id)
            }
        });
        let client = client(&settings).await?;
        let id = id.await?;
        Ok(Some(Arc::new(Self {
            client,
            owner: owner.clone(),
            id,
            copying: Mutex::default(),
            copy_turns: Semaphores::default(),
            upload_permits: Semaphore::new(MAX_UPLOADS),
            uploads: Mutex::default(),
            settings,
        })))
    }

    /// The name in the cluster of a sandbox's pod, or of a claim.
    pub fn name(&self, id: &SandboxId) -> String {
        format!("mcp-{}-{id}", self.id)
    }

    pub fn api<K: Object>(&self) -> Api<K> {
        Api::default_namespaced(self.client.clone())
    }

    pub async fn get<K: Object>(&self, name: &str) -> Result<Option<K>> {
        call(self.api().get_opt(name)).await
    }

    /// This server's, or only those of one of its sandboxes.
    pub async fn list<K: Object>(&self, sandbox: Option<&SandboxId>) -> Result<Vec<K>> {
        let narrower = sandbox.map(|id| format!(",{SANDBOX}={id}")).unwrap_or_default();
        let own = ListParams::default().labels(&format!("{SERVER}={}{narrower}", self.id));
        Ok(call(self.api().list(&own)).await?.items)
    }

    /// One that exists already counts as made.
    pub async fn create<K: Object>(&self, manifest: Value) -> Result<()> {
        let object: K = serde_json::from_value(manifest).map_err(|error| Error::internal(error.to_string()))?;
        call(async {
            match self.api().create(&PostParams::default(), &object).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
                made => made.map(drop),
            }
        })
        .await
    }

    /// One that has gone, or has another uid, counts as deleted.
    pub async fn delete<K: Object>(&self, name: &str, uid: Option<String>) -> Result<()> {
        let options = DeleteParams::default().preconditions(Preconditions { uid, resource_version: None });
        call(async {
            match self.api::<K>().delete_opt(name, &options).await {
                Err(kube::Error::Api(status)) if status.is_conflict() => Ok(()),
                deleted => deleted.map(drop),
            }
        })
        .await
    }
}

/// Makes one request, with a time limit. An error of the kind `Invalid` is the cluster's refusal, and so nothing was
/// done.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let failure =
        |cause: String| Error::unavailable(format!("The cluster cannot be reached: {}.", one_line(&cause, 400)));
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) if status.code == 401 => Err(Error::invalid(
            "The cluster does not take the server's credential. The owner must renew it, and restart the server.",
        )),
        Ok(Err(kube::Error::Api(status))) if status.code < 500 && ![409, 429].contains(&status.code) => {
            // The wording decides only on advice.
            let advice = if status.message.contains("exceeded quota") { FREE_QUOTA } else { "" };
            Err(Error::invalid(format!("The cluster refuses: {}.{advice}", one_line(&status.message, 600))))
        }
        Ok(Err(kube::Error::Api(status))) => Err(failure(status.message)),
        Ok(Err(error)) => Err(failure(anyhow::Error::from(error).root_cause().to_string())),
        Err(_) => Err(failure("it does not answer".into())),
    }
}

/// Sleeps between two polls of an object: briefly at first, and longer as the wait goes on.
pub async fn back_off(since: Instant) {
    tokio::time::sleep((since.elapsed() / 20).clamp(Duration::from_millis(50), Duration::from_secs(2))).await;
}
