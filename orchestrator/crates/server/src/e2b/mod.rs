//! E2B's protocol, translated to the agent's: the routes that manage long-lived sandboxes, and those that belong to one.

mod connect;
mod control;
mod failure;
mod filesystem;
mod interpreter;
mod listing;
mod ports;
mod process;
mod transfer;
mod wire;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use flashpan_audit::is_id;
use flashpan_runtime::long_lived::{Line, LongLivedSandbox};
use subtle::ConstantTimeEq;

#[cfg(feature = "fuzz")]
pub use self::connect::fuzz as fuzz_connect;
use self::failure::Failure;
pub(super) use self::filesystem::Watchers;
pub(super) use self::listing::{Documented, PAGE};
pub(super) use self::wire::ENVD_VERSION;
use super::error::ApiError;
use super::observe::Diverted;
use super::{App, Caller, body};

const ENVD: u16 = 49983;
const INTERPRETER: u16 = 49999;
const ID: &str = "e2b-sandbox-id";
const PORT: &str = "e2b-sandbox-port";
const ACCESS_TOKEN: &str = "x-access-token";
const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

pub(super) fn routes() -> Router<Arc<App>> {
    let either = |prefix: &str| {
        Router::new()
            .route(&format!("{prefix}/sandboxes"), post(control::create).get(listing::list))
            .route(&format!("{prefix}/sandboxes/{{id}}/connect"), post(control::connect))
    };
    either("")
        .merge(either("/v2"))
        .route("/sandboxes/{id}", get(listing::detail).delete(control::kill))
        .route("/sandboxes/{id}/fork", post(control::fork))
        .route("/sandboxes/{id}/metrics", get(listing::metrics))
        .route("/sandboxes/{id}/network", put(control::set_network))
        .route("/sandboxes/{id}/pause", post(control::pause))
        .route("/sandboxes/{id}/paused-retention", put(control::set_retention))
        .route("/sandboxes/{id}/resume", post(control::connect))
        .route("/sandboxes/{id}/snapshots", post(control::snapshot))
        .route("/sandboxes/{id}/timeout", post(control::set_timeout))
        .route("/snapshots", get(listing::snapshots))
}

/// A request's way into a running sandbox.
#[derive(Debug, Clone)]
struct Visit {
    /// Its owner, whoever holds the token.
    caller: Caller,
    resident: Arc<LongLivedSandbox>,
    line: Line,
}

/// Which sandbox a request is for.
#[derive(Debug, PartialEq)]
struct Address<'a> {
    id: &'a str,
    port: Option<u16>,
    /// The label after the first, which may be the sandbox's token.
    label: Option<&'a str>,
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn is_same(offered: Option<&str>, secret: &str) -> bool {
    offered.is_some_and(|offered| offered.as_bytes().ct_eq(secret.as_bytes()).into())
}

impl Address<'_> {
    fn of(headers: &HeaderMap) -> Option<Address<'_>> {
        if let Some(id) = headers.get(ID) {
            let port = headers.get(PORT).map_or(Some(ENVD), |_| text(headers, PORT)?.parse().ok());
            return Some(Address { id: id.to_str().unwrap_or_default(), port, label: None });
        }
        let mut labels = text(headers, header::HOST.as_str())?.split('.');
        let (port, id) = labels.next()?.split_once('-').filter(|(_, id)| is_id(id))?;
        Some(Address { id, port: Some(port.parse().ok()?), label: labels.next() })
    }

    fn admits(&self, app: &App, resident: &LongLivedSandbox, request: &Request) -> bool {
        let (record, headers) = (resident.record(), request.headers());
        // Clients send only the traffic token for contexts. It is also given to those who may just visit a port.
        let runs_code =
            self.port == Some(ENVD) || (self.port == Some(INTERPRETER) && request.uri().path() == "/execute");
        let by_name = record.is_public.unwrap_or_else(|| is_same(self.label, &record.host_token));
        app.keys_in(headers).any(|key| *key.id() == record.owner)
            || is_same(text(headers, ACCESS_TOKEN), &record.access_token)
            || (!runs_code && is_same(text(headers, TRAFFIC_TOKEN), &record.traffic_token))
            || (!matches!(self.port, Some(ENVD | INTERPRETER)) && by_name)
    }
}

/// The sandbox that a request names, if it is for one.
pub(super) fn addressee(headers: &HeaderMap) -> Option<&str> {
    Address::of(headers).map(|address| address.id)
}

pub(super) fn is_signed(request: &Request) -> bool {
    transfer::Signed::of(request.uri(), request.method()).is_some()
}

/// The sandbox and the port that it may reach. Absent unless it is for a sandbox.
pub(super) fn admission(
    app: &App,
    request: &Request,
) -> Option<Result<(Arc<LongLivedSandbox>, u16), Failure>> {
    let address = Address::of(request.headers());
    let signed = transfer::Signed::of(request.uri(), request.method())
        .filter(|_| address.as_ref().is_none_or(|address| address.port == Some(ENVD)));
    match signed {
        Some(signed) => Some(signed.find(app).map(|resident| (resident, ENVD))),
        None => address.map(|address| admit(app, &address, request)),
    }
}

/// Takes the requests that belong to a sandbox, whatever their paths.
pub(super) async fn divert(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let Some(admitted) = admission(&app, &request) else { return next.run(request).await };
    let owned = admitted.and_then(|(resident, port)| {
        let owner = resident.record().owner.clone();
        Ok((Caller::new(&app, app.in_force(&owner)?.ok_or_else(Failure::gone)?), resident, port))
    });
    let mut response = match owned {
        Ok((caller, resident, port)) => caller.clone().sign(visit(caller, resident, port, request).await),
        Err(failure) => refuse(failure, request),
    };
    response.extensions_mut().insert(Diverted);
    response
}

fn refuse(failure: Failure, request: Request) -> Response {
    body::discard(request);
    failure.into_response()
}

async fn visit(caller: Caller, resident: Arc<LongLivedSandbox>, port: u16, request: Request) -> Response {
    let (is_health, is_call) = (request.uri().path() == "/health", connect::is_call(request.uri().path()));
    let line = match caller.admit(&request) {
        Err(refusal) => Err(refusal.into()),
        // Asking whether it runs must not wake it.
        Ok(()) if is_health && port == ENVD => Ok(resident.line()),
        Ok(()) => resident.reach().await.map_err(Failure::from),
    };
    let visit = match line.and_then(|line| line.ok_or_else(Failure::gone)) {
        Ok(line) => Visit { caller, resident, line },
        Err(failure) => return refuse(failure, request),
    };
    let answer = match port {
        ENVD | INTERPRETER if is_health => Ok(StatusCode::NO_CONTENT.into_response()),
        ENVD if is_call => return connect::serve(visit, request).await,
        ENVD => transfer::serve(&visit, request).await,
        INTERPRETER => interpreter::serve(&visit, request).await,
        _ => ports::forward(&visit, port, request).await,
    };
    answer.unwrap_or_else(|failure| failure.unless_gone(&visit).into_response())
}

fn admit(
    app: &App,
    address: &Address<'_>,
    request: &Request,
) -> Result<(Arc<LongLivedSandbox>, u16), Failure> {
    let resident = app.residents.find(address.id).ok_or_else(Failure::gone)?;
    if address.admits(app, &resident, request) {
        let port = address.port.filter(|port| *port > 0);
        return Ok((
            resident,
            port.ok_or_else(|| Failure::invalid("E2b-Sandbox-Port must be from 1 to 65535"))?,
        ));
    }
    Err(match address.port {
        // Another key's sandbox does not exist.
        _ if app.keys_in(request.headers()).next().is_some() => Failure::gone(),
        Some(ENVD | INTERPRETER) => {
            let message = "this sandbox's token was not sent; send it as X-Access-Token, or send the API key";
            ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", message).into()
        }
        _ => Failure::new(
            StatusCode::FORBIDDEN,
            "this port is not public; send the sandbox's E2B-Traffic-Access-Token",
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_port_and_a_whole_id_make_a_host_a_sandboxes() {
        let id = "0123456789abcdef0123456789abcdef";
        let headers = |host: String| HeaderMap::from_iter([(header::HOST, host.parse().expect("a host"))]);
        let named = headers(format!("8000-{id}.token.localhost:8787"));
        assert_eq!(Address::of(&named), Some(Address { id, port: Some(8000), label: Some("token") }));
        for host in ["10-prod.example.com".into(), format!("api-{id}.example.com"), "localhost".into()] {
            assert_eq!(Address::of(&headers(host)), None);
        }
    }
}
