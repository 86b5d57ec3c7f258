//! Runs and new sandboxes: here if this node can take them, and else on another that can.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use flashpan_cluster::calls::Needs;
use flashpan_host::{lock, scaled_timeout, sized};
use flashpan_image::{BASE, shipped};
use flashpan_runtime::Error;
use flashpan_types::policy::{RequestedPolicy, RunOptions, Tier};
use serde::Deserialize;

use super::{FromPeer, Relay};
use crate::error::ApiError;
use crate::{Caller, ErrorBody, body, run_code};

/// Between nodes: take it only if you are less busy than this; only if by your terms too it may run twice; no.
const BELOW: &str = "flashpan-below";
const REPEATABLE: &str = "flashpan-repeatable";
const DECLINED: &str = "flashpan-declined";

/// How many nodes are asked when this one is only busy.
const PROBES: usize = 8;
const TRIES: usize = 3;
/// While all are busy, they are asked no more often.
const RESPITE: Duration = Duration::from_millis(20);

/// Refusals that come before anything has run, and that another node might not give.
const LOCAL_TROUBLES: [&str; 8] = [
    "overloaded",
    "tier_unavailable",
    "tier_preparing",
    "image_preparing",
    "image_unavailable",
    "unknown_image",
    "unenforceable",
    "disk_full",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Execute,
    RunCode,
    Sandbox,
}

/// As much of a request as says where it can go.
#[derive(Debug, Default, Deserialize)]
struct Peek {
    tier: Option<Tier>,
    #[serde(alias = "templateID")]
    image: Option<String>,
    language: Option<String>,
    policy: Option<RequestedPolicy>,
    rerun: Option<bool>,
}

/// `/run_code` ignores the other fields.
#[derive(Debug, Deserialize)]
struct PeekAtCode {
    language: String,
    rerun: Option<bool>,
}

struct Errand {
    kind: Kind,
    head: Parts,
    body: Bytes,
    /// Absent if it is not valid, or has shares, which are this host's.
    needs: Option<Needs>,
    is_repeatable: bool,
}

struct Taken<'a>(&'a Relay);

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Ordering::Relaxed);
    }
}

/// With whether it may run twice.
fn study(kind: Kind, caller: &Caller, body: &[u8]) -> Option<(Needs, bool)> {
    let peek = match kind {
        Kind::RunCode => {
            let PeekAtCode { language, rerun } =
                serde_json::from_str(&flashpan_eval::mend(&String::from_utf8_lossy(body))).ok()?;
            Peek { language: Some(language.replace("go_test", "go")), rerun, ..Peek::default() }
        }
        Kind::Sandbox if body.is_empty() => Peek::default(),
        _ => body::parse(body).ok()?,
    };
    let (key, policy) = (&caller.key, peek.policy.unwrap_or_default());
    let (_, policy) =
        key.rules().ok()?.constraints.apply(RunOptions { policy, ..RunOptions::default() }).ok()?;
    let image = match (peek.image, &peek.language) {
        (Some(name), _) => name.replace("code-interpreter-v1", "datascience"),
        (None, Some(language)) => key.rules().ok()?.languages.named(language).ok()?.image.clone(),
        (None, None) => BASE.into(),
    };
    let tier = caller.scheduler.resolve_tier(peek.tier).ok()?;
    let needs = Needs { owner: key.id().clone(), is_created: !key.is_operator(), tier, images: vec![image] };
    let is_repeatable = kind != Kind::Sandbox && (peek.rerun == Some(true) || !policy.has_network());
    policy.shares.is_empty().then_some((needs, is_repeatable))
}

/// A `/run_code` that has timed out may have run.
fn is_local_trouble(response: &Response) -> bool {
    let refusal = response.extensions().get::<ErrorBody>();
    refusal.is_some_and(|refusal| {
        LOCAL_TROUBLES.contains(&&*refusal.error_code)
            && (refusal.code, &*refusal.error_code) != (504, "overloaded")
    })
}

impl Errand {
    fn request(&self) -> Request {
        let mut request = Request::from_parts(self.head.clone(), self.body.clone().into());
        request.headers_mut().remove(header::TRANSFER_ENCODING);
        request
    }

    fn own_image(&self) -> Option<&String> {
        self.needs.as_ref()?.images.first().filter(|name| shipped::find(name).is_none())
    }
}

impl Relay {
    /// At 1 every slot is taken, and at 2 as many more are waiting.
    pub(super) fn busyness(&self) -> f64 {
        let (scheduler, taken) = (self.host.scheduler(), self.taken.load(Ordering::Relaxed));
        let load = scheduler.load();
        // Of many that come at once, none has reached admission yet.
        let counted = (load.waiting + load.running).max(taken + load.workers);
        counted as f64 / scheduler.capacity().running as f64
    }

    async fn run_here(&self, errand: &Errand, next: Next) -> Response {
        self.taken.fetch_add(1, Ordering::Relaxed);
        let _taken = Taken(self);
        match errand.own_image() {
            Some(name) if !self.host.mirror.has_image(name, scaled_timeout(5)).await => {
                ApiError::from(Error::ImagePreparing {
                    name: name.clone(),
                    work: "copied from another node".into(),
                })
                .into_response()
            }
            _ => next.run(errand.request()).await,
        }
    }

    /// Absent if no node that is less busy than `below` has taken it.
    async fn run_elsewhere(&self, errand: &Errand, below: f64) -> Option<Result<Response, ApiError>> {
        let (needs, is_choice) = (errand.needs.as_ref()?, below.is_finite());
        if is_choice && lock(&self.asked_in_vain).is_some_and(|at| at.elapsed() < RESPITE) {
            return None;
        }
        let (most, limit) =
            if is_choice { (PROBES, scaled_timeout(1) / 4) } else { (8 * PROBES, scaled_timeout(2)) };
        let offers = self.node.offers(needs, most, limit).await;
        for (_, node) in offers.iter().filter(|(busyness, _)| *busyness < below).take(TRIES) {
            let (Ok(tunnel), mut request) = (self.node.dial(node).await, errand.request()) else { continue };
            request.headers_mut().insert(BELOW, below.to_string().parse().ok()?);
            request.headers_mut().insert(REPEATABLE, u16::from(errand.is_repeatable).into());
            match self.send(node, tunnel, request).await {
                Ok(response) if response.headers().contains_key(DECLINED) => {}
                Err(_) if errand.is_repeatable => {}
                Err(mut refusal) => {
                    if errand.kind != Kind::Sandbox {
                        refusal.body.message +=
                            ". With network access it is not run again, unless the request has `rerun: true`";
                    }
                    return Some(Err(refusal));
                }
                answer => return Some(answer),
            }
        }
        *lock(&self.asked_in_vain) = Some(Instant::now());
        None
    }

    async fn run_for_peer(&self, errand: &Errand, next: Next) -> Response {
        let number = |name| errand.head.headers.get(name)?.to_str().ok()?.parse::<f64>().ok();
        let Some(below) = number(BELOW) else { return self.run_here(errand, next).await };
        let is_safe = errand.needs.is_some() && (errand.is_repeatable || number(REPEATABLE) == Some(0.0));
        if is_safe && self.jobs.is_open() && self.busyness() < below {
            let response = self.run_here(errand, next).await;
            if !is_local_trouble(&response) {
                return response;
            }
        }
        (StatusCode::SERVICE_UNAVAILABLE, [(DECLINED, HeaderValue::from(1))]).into_response()
    }

    pub(super) async fn overflow(
        &self,
        kind: Kind,
        caller: &Caller,
        request: Request,
        next: Next,
    ) -> Result<Response, ApiError> {
        let (head, sent) = request.into_parts();
        let read = body::read(Request::from_parts(head.clone(), sent), caller).await;
        let (body, share) = read
            .map_err(|refusal| if kind == Kind::RunCode { run_code::translate(refusal) } else { refusal })?;
        let (needs, is_repeatable) = sized(body.len(), || study(kind, caller, &body)).unzip();
        let errand =
            Errand { kind, head, body: body.into(), needs, is_repeatable: is_repeatable == Some(true) };
        if errand.head.extensions.get::<FromPeer>().is_some() {
            drop(share);
            return Ok(self.run_for_peer(&errand, next).await);
        }
        let request_key = errand.head.headers.get("idempotency-key").map(flashpan_audit::digest);
        if kind == Kind::Sandbox
            && (request_key.is_some() || errand.own_image().is_some())
            && let Some(node) = self.holder(caller, errand.own_image().cloned(), request_key.clone()).await
        {
            return self.forward(&node, errand.request()).await;
        }
        // Moving from one queue to another must be worth the journey.
        let busyness = Some(self.busyness()).filter(|busyness| *busyness >= 1.0 && kind != Kind::Sandbox);
        let below =
            if self.jobs.is_open() { busyness.map(|own| (own - 0.5).max(1.0)) } else { Some(f64::INFINITY) };
        let is_bound = kind == Kind::Sandbox
            && super::answers::holding(
                caller,
                caller.key.id(),
                errand.own_image().map(|name| &**name),
                request_key.as_deref(),
            )
            .is_some();
        if let Some(below) = below.filter(|_| !is_bound)
            && let Some(answer) = self.run_elsewhere(&errand, below).await
        {
            return answer;
        }
        // The handler counts it again.
        drop(share);
        let response = self.run_here(&errand, next).await;
        if is_bound || !is_local_trouble(&response) {
            return Ok(response);
        }
        // A full queue was weighed above.
        let is_full = kind != Kind::Sandbox && response.status() == StatusCode::TOO_MANY_REQUESTS;
        self.run_elsewhere(&errand, if is_full { 1.0 } else { f64::INFINITY }).await.unwrap_or(Ok(response))
    }
}
