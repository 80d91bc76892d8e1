//! Previews: each shared port has a host name of its own, so the agent's pages never run on the
//! server's origin, get none of its cookies, and can use absolute paths.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio_util::task::AbortOnDropHandle;

use super::{find, gone, take_place};
use crate::http::listen::Peer;
use crate::http::page::Problem;
use crate::http::{Server, Shared, header_text};
use crate::links::{self, Target};
use crate::wire::work::Source;
use crate::workspace::Stream;

const FIRST_BYTE: Duration = Duration::from_secs(110);
/// How soon an open connection notices that its link has expired or been revoked.
const RECHECK: Duration = Duration::from_secs(5);

/// Takes every request for a name under the preview domain, so none of the server's routes exists there.
pub async fn intercept(State(server): Shared, request: Request, next: Next) -> Response {
    let host = header_text(request.headers(), header::HOST).unwrap_or_default().to_lowercase();
    let name = host.split(':').next().filter(|name| *name != server.public.host()).unwrap_or_default();
    match links::preview_domain(&server.app, &server.public)
        .and_then(|domain| name.strip_suffix(domain)?.strip_suffix('.'))
    {
        Some(token) => forward(server.clone(), token.to_owned(), &host, request).await.into_response(),
        None => next.run(request).await,
    }
}

async fn forward(
    server: std::sync::Arc<Server>,
    token: String,
    host: &str,
    mut request: Request,
) -> Result<Response, Problem> {
    let peer = request.extensions().get::<Peer>().cloned().ok_or_else(gone)?;
    let link = find(&server, &peer, &token)?;
    let Target::Preview(port) = link.target else { return Err(gone()) };
    let turn = take_place(&server, &token, 128, FIRST_BYTE).await?;
    let unreachable = |reason: String| Problem(StatusCode::BAD_GATEWAY, reason);
    let stream = Stream::open(&server.app.workspaces, &link.place, Source::Port(port)).await.map_err(unreachable)?;

    // Dev servers answer only to localhost.
    let outside = format!("{}://{host}", server.public.url.scheme());
    let inside = format!("http://localhost:{port}");
    let translated = |value: Option<&str>, from: &str, to: &str| {
        HeaderValue::from_str(&format!("{to}{}", value?.strip_prefix(from)?)).ok()
    };
    let origin = translated(header_text(request.headers(), header::ORIGIN), &outside, &inside);
    let own_host = translated(Some(&inside), "http://", "");
    request.headers_mut().extend(
        origin.map(|origin| (header::ORIGIN, origin)).into_iter().chain(own_host.map(|host| (header::HOST, host))),
    );

    let (near, far) = tokio::io::duplex(256 << 10);
    let carrying = tokio::spawn(async move {
        let _turn = turn;
        let revoked = async {
            while find(&server, &peer, &token).is_ok() {
                tokio::time::sleep(RECHECK).await;
            }
        };
        tokio::select! {
            () = carry(far, &stream) => {}
            () = revoked => {}
        }
    });
    let visitor = hyper::upgrade::on(&mut request);
    let exchange = async {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(near)).await?;
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await
    };
    let answered = tokio::time::timeout(FIRST_BYTE, exchange).await.ok().and_then(Result::ok);
    let mut response =
        answered.ok_or_else(|| unreachable(format!("What listens on port {port} gave no HTTP answer.")))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let application = hyper::upgrade::on(&mut response);
        let relay = tokio::spawn(async move {
            if let (Ok(visitor), Ok(application)) = tokio::join!(visitor, application) {
                let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(visitor), &mut TokioIo::new(application)).await;
            }
        });
        // The copy would wait for ever for a visitor who does not close their side.
        tokio::spawn(async move {
            let _ = carrying.await;
            let _ = tokio::time::timeout(RECHECK, AbortOnDropHandle::new(relay)).await;
        });
    }
    let location = translated(header_text(response.headers(), header::LOCATION), &inside, &outside);
    let headers = response.headers_mut();
    headers.extend(location.map(|location| (header::LOCATION, location)));
    // The host name is the secret.
    headers.insert(header::REFERRER_POLICY, HeaderValue::from_static("same-origin"));
    headers.insert("x-robots-tag", HeaderValue::from_static("noindex"));
    Ok(response.map(Body::new))
}

/// Moves bytes both ways until either side ends.
async fn carry(connection: DuplexStream, stream: &Stream) {
    let (mut reader, mut writer) = tokio::io::split(connection);
    let inward = async {
        let mut piece = Vec::with_capacity(64 << 10);
        while reader.read_buf(&mut piece).await.is_ok_and(|count| count > 0) && stream.write(&piece).await.is_ok() {
            piece.clear();
        }
    };
    let outward = async {
        while let Ok(Some(piece)) = stream.read().await
            && writer.write_all(&piece).await.is_ok()
        {}
    };
    tokio::select! {
        () = inward => {}
        () = outward => {}
    }
}
