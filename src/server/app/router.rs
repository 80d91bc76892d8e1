//! All of the server's routes.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderName, header};
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use super::server::Server;
use super::wiring::state;
use super::{health, home};
use crate::server::call::endpoint::Endpoint;
use crate::server::config::values::PublicUrl;
use crate::server::console::reader::Describers;
use crate::server::console::sessions::Sessions;
use crate::server::console::state::Console;
use crate::server::http::body::Budget;
use crate::server::http::forms::on_own_host;
use crate::server::oauth::authority::Authority;
use crate::server::oauth::bearer::is_allowed_origin;
use crate::server::oauth::endpoints;
use crate::server::oauth::password::Password;
use crate::server::{console, mcp};

pub fn router(server: Server, public: PublicUrl, password: Password) -> anyhow::Result<Router> {
    let Server { workspaces, dispatcher, parts } = server;
    let services = workspaces.services.clone();
    let authority =
        Arc::new(Authority::new(services.clone(), public.clone(), password, parts.scopes.into_iter().collect()));
    let endpoint =
        Arc::new(Endpoint { authority: authority.clone(), dispatcher: dispatcher.clone(), bodies: Budget::default() });
    let console = Arc::new(Console {
        services,
        public: public.clone(),
        authority: authority.clone(),
        workspaces: workspaces.clone(),
        sandboxes: state(&parts.states)?,
        production: state(&parts.states)?,
        describers: Describers { dispatcher, events: parts.events },
        sessions: Sessions::default(),
    });

    // No cookie opens any of these routes, so any page may read what they answer.
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::any())
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([header::WWW_AUTHENTICATE, HeaderName::from_static("mcp-protocol-version")])
        .max_age(Duration::from_secs(7200));
    let allowed = authority.clone();
    let known_origins = AllowOrigin::predicate(move |origin, _| is_allowed_origin(&allowed, origin));
    let public = Arc::new(public);
    let with_forms = console::routes(console)
        .merge(endpoints::for_the_owner(authority.clone()))
        .route_layer(from_fn_with_state(public.clone(), on_own_host));

    let mut router = Router::new()
        .route("/", get(home::home))
        .route("/favicon.ico", get(home::favicon))
        .fallback(home::not_found)
        .with_state(public)
        .merge(mcp::routes(endpoint.clone(), parts.extras).route_layer(cors.clone().allow_origin(known_origins)))
        .merge(endpoints::for_clients(authority).route_layer(cors))
        .merge(with_forms)
        .merge(health::routes(endpoint.clone(), workspaces));
    for routes in parts.routes {
        router = router.merge(routes(&endpoint));
    }
    Ok(parts.layers.into_iter().fold(router, |router, layer| layer(&endpoint, router)))
}
