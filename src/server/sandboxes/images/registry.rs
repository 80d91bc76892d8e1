//! One image at its registry. It translates the client library's requests and errors.

use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use oci_client::client::{ClientConfig, ClientProtocol, SizedStream, current_platform_resolver};
use oci_client::errors::{DigestError, OciDistributionError as OciError, OciErrorCode};
use oci_client::manifest::{self, OciDescriptor, OciImageManifest, OciManifest};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use serde_json::Value;
use url::Url;

use super::config;
use super::guard::{Failure, Guard};
use super::token;
use crate::base::address::AddressRule;
use crate::base::crypto::{sha256, use_ring_for_tls};
use crate::base::encoding::hex;
use crate::base::json::{self, text};
use crate::base::text::{list, one_line};
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::image::{Compression, Image, ImportImage, Layer};
use crate::server::config::values::is_loopback;
use crate::server::http::client::shared_client;

const MANIFESTS: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];
const MAX_CONFIG: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
/// Bytes of an image's variables, which are copied into each sandbox's record.
const MAX_ENV: usize = 16 << 10;
const STALL: Duration = Duration::from_secs(60);
const RETRIES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const WRONG_PART: &str = "A part of it does not have the size and digest that its manifest gives.";

pub struct Registry {
    client: Client,
    reference: Reference,
    auth: RegistryAuth,
    guard: Guard,
}

/// What an image is made of.
pub struct Description {
    pub import: ImportImage,
    /// The digests of the image's layers.
    pub digests: Vec<String>,
}

/// A layer or a configuration on its way. It ends cleanly only if it has its size and its digest.
pub struct Blob<'a> {
    registry: &'a Registry,
    digest: String,
    stream: SizedStream,
    bytes: u64,
    left: u64,
    /// The hash of what has been passed on.
    received: ring::digest::Context,
    /// How often the transfer has broken off.
    breaks: u32,
}

struct Fetched<M> {
    /// The digest that the image's name stands for. For a manifest that an index lists, that is the index's.
    digest: String,
    /// The SHA-256 of the manifest itself, in hex.
    hash: String,
    manifest: M,
}

impl Registry {
    pub async fn open(reference: Reference, auth: RegistryAuth, rules: AddressRule) -> Result<Self> {
        use_ring_for_tls();
        let is_plain = speaks_plain_http(reference.resolve_registry(), &rules).await;
        let guard = Guard::start(rules).await.map_err(|error| Error::unavailable(format!("{error}.")))?;
        let config = ClientConfig {
            protocol: if is_plain { ClientProtocol::Http } else { ClientProtocol::Https },
            https_proxy: Some(guard.url.clone()),
            http_proxy: Some(guard.url.clone()),
            connect_timeout: Some(STALL),
            read_timeout: Some(STALL),
            user_agent: concat!("mcp-sandbox/", env!("CARGO_PKG_VERSION")),
            ..ClientConfig::default()
        };
        // Making a client blocks, as it reads the host's certificates.
        let client = tokio::task::spawn_blocking(|| Client::try_from(config).map_err(|error| error.to_string())).await;
        let client = client.unwrap_or_else(|panic| Err(panic.to_string()));
        let client =
            client.map_err(|error| Error::unavailable(format!("The server cannot make requests: {error}.")))?;
        let registry = Self { client, reference, auth, guard };
        // Within a request, the library would drop the reason for which it has got no token.
        match registry.client.auth(&registry.reference, &registry.auth, RegistryOperation::Pull).await {
            Err(OciError::AuthenticationFailure(_)) => return Err(registry.why_no_token(is_plain).await),
            result => drop(registry.received(result)?),
        }
        Ok(registry)
    }

    /// The library reports every answer of a token service but 200 as a denial. Only 401 and 403 are one.
    async fn why_no_token(&self, is_plain: bool) -> Error {
        let status = token::status(&self.guard.url, is_plain, &self.reference, &self.auth).await;
        let error = match status {
            Some(401 | 403) => OciError::AuthenticationFailure(String::new()),
            Some(code @ (429 | 500..)) => OciError::ServerError { code, url: String::new(), message: String::new() },
            _ => return Error::unavailable(format!("The token service of {} has failed.", self.reference.registry())),
        };
        self.explain(error)
    }

    pub fn host(&self) -> &str {
        self.reference.registry()
    }

    /// What its tag stands for now. Docker Hub does not count this against its limit on pulls.
    pub async fn digest(&self) -> Result<String> {
        self.received(self.client.fetch_manifest_digest(&self.reference, &self.auth).await)
    }

    /// With `has_owners`, it is stored apart from the same image without them.
    pub async fn describe(&self, has_owners: bool) -> Result<Description> {
        let Fetched { digest, hash, manifest } = self.manifest_for_this_host().await?;
        let config = self.configuration(&manifest.config).await?;
        let env = config::strings(&config, "/config/Env");
        if env.iter().map(|variable| variable.len() + 3).sum::<usize>() > MAX_ENV {
            return Err(Error::invalid(format!("Its variables are over {} KB.", MAX_ENV >> 10)));
        }
        if manifest.layers.len() > MAX_LAYERS {
            return Err(Error::invalid(format!("It has over {MAX_LAYERS} layers.")));
        }
        let layers = manifest.layers.iter().map(layer).collect::<Result<_>>()?;
        let id = if has_owners { hex(&sha256(format!("{hash} with owners"))) } else { hash };
        let id = id.try_into().map_err(Error::internal)?;
        let image =
            Image { name: self.reference.whole(), digest, id, env, start: Some(config::start(&config)), has_owners };
        let digests = manifest.layers.into_iter().map(|layer| layer.digest).collect();
        Ok(Description { import: ImportImage { image, layers }, digests })
    }

    pub async fn blob(&self, digest: &str, bytes: u64) -> Result<Blob<'_>> {
        let stream = with_retries(|| self.open_blob(digest)).await?;
        let received = ring::digest::Context::new(&ring::digest::SHA256);
        Ok(Blob { registry: self, digest: digest.into(), stream, bytes, left: bytes, received, breaks: 0 })
    }

    /// A layer's own `urls` are never followed.
    async fn open_blob(&self, digest: &str) -> Result<SizedStream> {
        self.received(self.client.pull_blob_stream(&self.reference, checked_digest(digest)?).await)
    }

    async fn manifest_for_this_host(&self) -> Result<Fetched<OciImageManifest>> {
        let Fetched { digest, hash, manifest } = self.manifest(&self.reference).await?;
        let index = match manifest {
            OciManifest::Image(manifest) => return Ok(Fetched { digest, hash, manifest }),
            OciManifest::ImageIndex(index) => index,
        };
        let Some(own) = current_platform_resolver(&index.manifests) else {
            let platforms = index.manifests.iter().filter_map(|entry| entry.platform.as_ref());
            let platforms = platforms.map(|platform| format!("{}/{}", platform.os, platform.architecture));
            return Err(other_platform(&list(platforms.filter(|platform| platform != "unknown/unknown"))));
        };
        match self.manifest(&self.reference.clone_with_digest(checked_digest(&own)?.into())).await? {
            Fetched { hash, manifest: OciManifest::Image(manifest), .. } => Ok(Fetched { digest, hash, manifest }),
            _ => Err(Error::invalid("Its index leads to another index, which is not supported.")),
        }
    }

    /// The library has checked it against the digest in the reference, or else in the reply.
    async fn manifest(&self, reference: &Reference) -> Result<Fetched<OciManifest>> {
        let pull = || async { self.received(self.client.pull_manifest_raw(reference, &self.auth, &MANIFESTS).await) };
        let (body, digest) = with_retries(pull).await?;
        let manifest = json::parse(&body).ok().and_then(|value| serde_json::from_value(value).ok());
        let manifest = manifest.ok_or_else(|| Error::invalid("Its manifest is not an OCI or Docker image's."))?;
        Ok(Fetched { digest: checked_digest(&digest)?.into(), hash: hex(&sha256(&body)), manifest })
    }

    async fn configuration(&self, config: &OciDescriptor) -> Result<Value> {
        let types = [manifest::IMAGE_CONFIG_MEDIA_TYPE, manifest::IMAGE_DOCKER_CONFIG_MEDIA_TYPE];
        let bytes = match u64::try_from(config.size) {
            Ok(bytes) if types.contains(&config.media_type.as_str()) => bytes,
            _ => {
                let kind = one_line(&config.media_type, 100);
                return Err(Error::invalid(format!("It is no container image, but {kind}.")));
            }
        };
        if bytes > MAX_CONFIG {
            return Err(Error::invalid(format!("Its configuration is over {} MB.", MAX_CONFIG >> 20)));
        }
        let mut blob = self.blob(&config.digest, bytes).await?;
        let mut body = Vec::new();
        while let Some(piece) = blob.next().await? {
            body.extend(piece);
        }
        let config =
            json::parse(body).map_err(|error| Error::invalid(format!("Its configuration is damaged: {error}.")))?;
        let platform = format!("{}/{}", text(&config, "/os"), text(&config, "/architecture"));
        if platform != own_platform() {
            return Err(other_platform(&platform));
        }
        Ok(config)
    }

    /// Tells the proxy that a reply has been consumed, and translates a failure.
    fn received<T>(&self, result: std::result::Result<T, OciError>) -> Result<T> {
        self.guard.reset_count();
        result.map_err(|error| self.explain(error))
    }

    /// No URL is shown: that of a redirect may be signed.
    fn explain(&self, error: OciError) -> Error {
        let host = self.reference.registry();
        let missing = || Error::not_found(format!("{host} has no such image. Check its name and its tag."));
        let limited = || Error::retry_after(600, format!("{host} limits how often this host may pull."));
        let denied = || match self.auth {
            RegistryAuth::Anonymous => Error::not_found(format!(
                "{host} has no such image, or wants a password for it. Check its name. \
                 For a private one, the owner can set sandboxes.registries.\"{host}\".auth_file."
            )),
            _ => Error::not_found(format!(
                "{host} has no such image, or refuses the server's password for it. \
                 Check its name, or have the owner check that registry's auth_file."
            )),
        };
        match error {
            OciError::AuthenticationFailure(_)
            | OciError::UnauthorizedError { .. }
            | OciError::ServerError { code: 403, .. } => denied(),
            OciError::ServerError { code: 404, .. } => missing(),
            OciError::ServerError { code: 429, .. } => limited(),
            OciError::ServerError { code, .. } => Error::unavailable(format!("{host} answers with status {code}.")),
            OciError::RegistryError { envelope, .. } => match envelope.errors.first().map(|error| &error.code) {
                Some(OciErrorCode::Denied | OciErrorCode::Unauthorized) => denied(),
                Some(OciErrorCode::ManifestUnknown | OciErrorCode::NameUnknown | OciErrorCode::NotFound) => missing(),
                Some(OciErrorCode::Toomanyrequests) => limited(),
                _ => Error::unavailable(format!("{host} refuses: {}", one_line(&envelope.to_string(), 300))),
            },
            OciError::DigestError(error) => wrong_digest(&error),
            OciError::RequestError(error) => self.broken(anyhow::Error::from(error.without_url())),
            other => self.broken(other.into()),
        }
    }

    fn broken(&self, error: anyhow::Error) -> Error {
        let cause = one_line(&error.root_cause().to_string(), 300);
        match self.guard.failure() {
            Some(Failure::Refused(reason)) => Error::invalid(format!("The pull is refused, because {reason}.")),
            Some(Failure::Unreachable(reason)) => Error::unavailable(format!("{reason}.")),
            None if cause.contains("certificate") => Error::unavailable(format!(
                "The registry's certificate is not trusted ({cause}). \
                 For a private authority, the owner can set SSL_CERT_FILE for the server."
            )),
            None => Error::unavailable(format!("The request to {} failed: {cause}.", self.reference.registry())),
        }
    }
}

impl Blob<'_> {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let mut piece = self.read().await;
        while piece.as_ref().is_err_and(|error| error.kind == Kind::Unavailable) && self.breaks < RETRIES {
            self.breaks += 1;
            piece = self.resume().await;
        }
        let piece = piece?;
        self.received.update(piece.as_deref().unwrap_or_default());
        let left = match &piece {
            Some(piece) => self.left.checked_sub(piece.len() as u64),
            None => Some(self.left).filter(|&left| left == 0),
        };
        self.left = left.ok_or_else(|| Error::invalid(WRONG_PART))?;
        Ok(piece)
    }

    async fn read(&mut self) -> Result<Option<Bytes>> {
        let piece = self.stream.try_next().await.map_err(|error| match error.downcast::<DigestError>() {
            Ok(error) => wrong_digest(&error),
            Err(error) => self.registry.broken(error.into()),
        })?;
        self.registry.guard.reset_count();
        Ok(piece)
    }

    /// Fetches it again, and returns the first piece that is new. The library checks the digest of this download
    /// alone, so its start must be what has been passed on.
    async fn resume(&mut self) -> Result<Option<Bytes>> {
        self.stream = with_retries(|| self.registry.open_blob(&self.digest)).await?;
        let mut known = self.bytes - self.left;
        let mut again = ring::digest::Context::new(&ring::digest::SHA256);
        let mut rest = Bytes::new();
        while known > 0 {
            rest = self.read().await?.ok_or_else(|| Error::invalid(WRONG_PART))?;
            let start = rest.split_to(known.min(rest.len() as u64) as usize);
            again.update(&start);
            known -= start.len() as u64;
        }
        if again.finish().as_ref() != self.received.clone().finish().as_ref() {
            return Err(Error::invalid(WRONG_PART));
        }
        Ok(Some(rest))
    }
}

/// Repeats a request whose failure may pass, such as a 503 or a connection that breaks.
async fn with_retries<T, F: Future<Output = Result<T>>>(request: impl Fn() -> F) -> Result<T> {
    for retry in 0..RETRIES {
        match request().await {
            Err(error) if error.kind == Kind::Unavailable => tokio::time::sleep(FIRST_PAUSE * 2u32.pow(retry)).await,
            result => return result,
        }
    }
    request().await
}

/// Plain HTTP is allowed only for a listed registry on loopback, so no other is probed.
async fn speaks_plain_http(registry: &str, rules: &AddressRule) -> bool {
    let is_listed = |url: &Url| rules.lists(url.host_str().unwrap_or_default(), url.port().unwrap_or(80));
    let url = Url::parse(&format!("http://{registry}/v2/")).ok().filter(is_loopback).filter(is_listed);
    let Some(url) = url else { return false };
    let Ok(client) = shared_client() else { return false };
    let answer = client.get(url).timeout(STALL).send().await;
    answer.is_ok_and(|answer| matches!(answer.status().as_u16(), 200 | 401))
}

fn layer(descriptor: &OciDescriptor) -> Result<Layer> {
    let unsupported = || Error::invalid(format!("It has a layer of type {}.", one_line(&descriptor.media_type, 100)));
    let compression = match descriptor.media_type.rsplit_once(".tar").ok_or_else(unsupported)?.1 {
        "" => Compression::None,
        "+gzip" | ".gzip" => Compression::Gzip,
        "+zstd" | ".zstd" => Compression::Zstd,
        _ => return Err(unsupported()),
    };
    Ok(Layer { bytes: descriptor.size.clamp(0, 1 << 50) as u64, compression })
}

/// A digest becomes a part of a URL.
fn checked_digest(digest: &str) -> Result<&str> {
    let hash = digest.strip_prefix("sha256:").or(digest.strip_prefix("sha512:"));
    if hash.is_some_and(|hash| matches!(hash.len(), 64 | 128) && hash.bytes().all(|byte| byte.is_ascii_hexdigit())) {
        return Ok(digest);
    }
    Err(Error::invalid(format!("It names `{}`, which is not a digest.", one_line(digest, 150))))
}

fn wrong_digest(error: &DigestError) -> Error {
    Error::invalid(format!("What the registry sent does not match its digest. {}.", one_line(&error.to_string(), 300)))
}

fn own_platform() -> String {
    format!("linux/{}", oci_client::config::Architecture::default())
}

fn other_platform(platforms: &str) -> Error {
    let platforms = one_line(platforms, 300);
    let own = own_platform();
    Error::invalid(format!("It is built for {platforms}, and this host's architecture is {own}."))
}
