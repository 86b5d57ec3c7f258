//! Placing a run or a new sandbox: here if this node can take it, and otherwise on another node that can.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use flashpan_cluster::queries::NodeRequirements;
use flashpan_host::{block_in_place_if_large, lock, scaled_timeout};
use flashpan_image::{BASE, shipped};
use flashpan_runtime::{Principal, RuntimeError, Scheduler};
use flashpan_types::policy::{RequestedPolicy, RunOptions, Tier};
use serde::Deserialize;

use super::node::Relay;
use super::router::ClusterRouter;
use crate::body::{self, BufferedBody};
use crate::connections::FromPeer;
use crate::error::{ApiError, ApiErrorKind};
use crate::headers::{IDEMPOTENCY_KEY, header_text};
use crate::route::RunFormat;

/// This header tells a node to take the request only if its load factor is below the value.
const MAX_LOAD: &str = "flashpan-below";
/// This header says that the sender may run the request twice, so the node must decline if its own rules forbid that.
const REPEATABLE: &str = "flashpan-repeatable";
/// This header marks the response of a node that did not take the request.
const DECLINED: &str = "flashpan-declined";

/// This many nodes are asked for their load when this node could serve the request itself.
const NODES_TO_PROBE: usize = 8;
const NODES_TO_TRY: usize = 3;
/// While every node is busy, they are asked no more often than this.
const SEARCH_BACKOFF: Duration = Duration::from_millis(20);

/// A `Workload` is the kind of request that is being placed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Workload {
    Run(RunFormat),
    Sandbox,
}

/// `PlacementFields` holds the fields of a request that say where it can go.
#[derive(Debug, Default, Deserialize)]
struct PlacementFields {
    tier: Option<Tier>,
    #[serde(alias = "templateID")]
    image: Option<String>,
    language: Option<String>,
    policy: Option<RequestedPolicy>,
    rerun: Option<bool>,
}

/// `/run_code` ignores the other placement fields.
#[derive(Debug, Deserialize)]
struct RunCodePlacementFields {
    language: String,
    rerun: Option<bool>,
}

/// `Requirements` is what another node must offer to serve a request.
struct Requirements {
    node_requirements: NodeRequirements,
    /// Whether the request may run again after a node that had it is lost.
    is_repeatable: bool,
}

/// A `BufferedRequest` can be sent more than once.
struct BufferedRequest {
    workload: Workload,
    head: Parts,
    body: Bytes,
    /// This is `None` if the request must stay here: it is not valid, or it has shares, which are this host's files.
    requirements: Option<Requirements>,
}

/// An `AcceptedRun` counts in its node's load until it is dropped.
struct AcceptedRun<'a>(&'a AtomicUsize);

impl ClusterRouter {
    /// Runs the request on this node or on another, whichever is the better place for it.
    pub(super) async fn balance(
        &self,
        workload: Workload,
        caller: &Principal,
        request: Request,
        next: Next,
    ) -> Result<Response, ApiError> {
        let relay = &self.relay;
        let (head, body) = request.into_parts();
        let BufferedBody { bytes, permit } =
            match self.bodies.read(caller, Request::from_parts(head.clone(), body)).await {
                Err(error) if workload == Workload::Run(RunFormat::RunCode) => {
                    return Err(error.for_sandbox_fusion());
                }
                buffered => buffered?,
            };
        let requirements = block_in_place_if_large(bytes.len(), || {
            read_requirements(workload, caller, &self.local.scheduler, &bytes)
        });
        let request = BufferedRequest { workload, head, body: bytes.into(), requirements };
        if request.head.extensions.get::<FromPeer>().is_some() {
            drop(permit);
            return Ok(run_for_peer(relay, &request, next).await);
        }

        // A sandbox must start where its snapshot is, and a repeated request must go where the first one went.
        let mut must_stay = false;
        if workload == Workload::Sandbox {
            let request_key = request.head.headers.get(IDEMPOTENCY_KEY).map(flashpan_audit::sha256_hex);
            let image = request.custom_image();
            if (request_key.is_some() || image.is_some())
                && let Some(node) =
                    self.find_holder(caller.id(), image.map(String::from), request_key.clone()).await
            {
                return relay.forward(&node, request.to_request()).await;
            }
            must_stay = self.local.find(caller.id(), image, request_key.as_deref()).is_some();
        }

        if !must_stay
            && let Some(max_load) = load_worth_moving_to(relay, workload)
            && let Some(answer) = run_elsewhere(relay, &request, max_load).await
        {
            return answer;
        }

        // The handler counts the body again.
        drop(permit);
        let response = run_here(relay, &request, next).await;
        if must_stay || !may_succeed_elsewhere(&response) {
            return Ok(response);
        }
        // Queues were compared above, so a run that found this one full moves only to a free slot.
        let is_queue_full =
            workload != Workload::Sandbox && response.status() == StatusCode::TOO_MANY_REQUESTS;
        let max_load = if is_queue_full { 1.0 } else { f64::INFINITY };
        run_elsewhere(relay, &request, max_load).await.unwrap_or(Ok(response))
    }
}

/// Returns the load below which another node should get the request first, or `None` if this node should.
fn load_worth_moving_to(relay: &Relay, workload: Workload) -> Option<f64> {
    if !relay.jobs.accepts_work() {
        return Some(f64::INFINITY);
    }
    let load = relay.load_factor();
    // Moving from one queue to another must be worth the journey.
    (workload != Workload::Sandbox && load >= 1.0).then_some((load - 0.5).max(1.0))
}

async fn run_here(relay: &Relay, request: &BufferedRequest, next: Next) -> Response {
    let _accepted = AcceptedRun::new(&relay.accepted_runs);
    if let Some(name) = request.custom_image()
        && let Some(Requirements { node_requirements, .. }) = &request.requirements
        && !relay.replicator().wait_for_image(&node_requirements.owner, name, scaled_timeout(5)).await
    {
        let error =
            RuntimeError::ImagePreparing { name: name.into(), work: "copied from another node".into() };
        return ApiError::from(error).into_response();
    }
    next.run(request.to_request()).await
}

/// Offers the request to the nodes whose load is below `max_load`. Returns `None` if none of them took it.
async fn run_elsewhere(
    relay: &Relay,
    request: &BufferedRequest,
    max_load: f64,
) -> Option<Result<Response, ApiError>> {
    let Requirements { node_requirements, is_repeatable } = request.requirements.as_ref()?;
    let offers = if max_load.is_finite() {
        // This node is only busy, so the search must be cheap.
        if lock(&relay.last_failed_search).is_some_and(|time| time.elapsed() < SEARCH_BACKOFF) {
            return None;
        }
        relay.node.capable_peers(node_requirements, NODES_TO_PROBE, scaled_timeout(1) / 4).await
    } else {
        relay.node.capable_peers(node_requirements, 8 * NODES_TO_PROBE, scaled_timeout(2)).await
    };
    for (_, node) in offers.iter().filter(|(load, _)| *load < max_load).take(NODES_TO_TRY) {
        let Ok(tunnel) = relay.node.dial(node).await else { continue };
        let mut offered = request.to_request();
        offered.headers_mut().insert(MAX_LOAD, max_load.to_string().parse().ok()?);
        offered.headers_mut().insert(REPEATABLE, u16::from(*is_repeatable).into());
        match relay.send(node, tunnel, offered).await {
            Ok(response) if response.headers().contains_key(DECLINED) => {}
            Ok(response) => return Some(Ok(response)),
            // The key has no room for a tunnel, so nothing was sent. A node that is only busy answers for itself.
            Err(error) if error.kind == ApiErrorKind::Overloaded => {
                let is_run_code = request.workload == Workload::Run(RunFormat::RunCode);
                let error = if is_run_code { error.for_sandbox_fusion() } else { error };
                return max_load.is_infinite().then_some(Err(error));
            }
            Err(_) if *is_repeatable => {}
            Err(mut error) => {
                if request.workload != Workload::Sandbox {
                    error.body.message +=
                        ". With network access it is not run again, unless the request has `rerun: true`";
                }
                return Some(Err(error));
            }
        }
    }
    *lock(&relay.last_failed_search) = Some(Instant::now());
    None
}

/// Runs or declines a request that another node has offered. One that it forwarded with no condition is always run.
async fn run_for_peer(relay: &Relay, request: &BufferedRequest, next: Next) -> Response {
    let number = |name| header_text(&request.head.headers, name)?.parse::<f64>().ok();
    let Some(max_load) = number(MAX_LOAD) else { return run_here(relay, request, next).await };
    let sender_may_repeat = number(REPEATABLE) != Some(0.0);
    let is_safe = request.requirements.as_ref().is_some_and(|own| own.is_repeatable || !sender_may_repeat);
    if is_safe && relay.jobs.accepts_work() && relay.load_factor() < max_load {
        let response = run_here(relay, request, next).await;
        if !may_succeed_elsewhere(&response) {
            return response;
        }
    }
    (StatusCode::SERVICE_UNAVAILABLE, [(DECLINED, HeaderValue::from(1))]).into_response()
}

/// Says whether the response is a refusal that came before anything ran, and that another node might not give.
fn may_succeed_elsewhere(response: &Response) -> bool {
    let error = response.extensions().get::<ApiError>();
    error.is_some_and(|error| matches!(error.kind, ApiErrorKind::Overloaded | ApiErrorKind::HostCannotServe))
}

/// Returns what another node would need to serve the request in `body`, or `None` if no other node can.
fn read_requirements(
    workload: Workload,
    caller: &Principal,
    scheduler: &Scheduler,
    body: &[u8],
) -> Option<Requirements> {
    let fields = match workload {
        Workload::Run(RunFormat::RunCode) => {
            let RunCodePlacementFields { language, rerun } =
                serde_json::from_str(&flashpan_eval::repair_python_json(&String::from_utf8_lossy(body)))
                    .ok()?;
            PlacementFields {
                language: Some(language.replace("go_test", "go")),
                rerun,
                ..PlacementFields::default()
            }
        }
        Workload::Sandbox if body.is_empty() => PlacementFields::default(),
        _ => body::parse(body).ok()?,
    };
    let rules = caller.rules().ok()?;
    let options = RunOptions { policy: fields.policy.unwrap_or_default(), ..RunOptions::default() };
    let (_, policy) = rules.constraints.apply(options).ok()?;
    if !policy.shares.is_empty() {
        return None;
    }
    let image = match (fields.image, &fields.language) {
        (Some(name), _) => name.replace("code-interpreter-v1", "datascience"),
        (None, Some(language)) => rules.languages.named(language).ok()?.image.clone(),
        (None, None) => BASE.into(),
    };
    let tier = scheduler.resolve_tier(fields.tier).ok()?;
    Some(Requirements {
        node_requirements: NodeRequirements {
            owner: caller.id().clone(),
            is_api_key: !caller.is_operator(),
            tier,
            images: vec![image],
        },
        is_repeatable: workload != Workload::Sandbox && (fields.rerun == Some(true) || !policy.has_network()),
    })
}

impl BufferedRequest {
    fn to_request(&self) -> Request {
        let mut request = Request::from_parts(self.head.clone(), self.body.clone().into());
        request.headers_mut().remove(header::TRANSFER_ENCODING);
        request
    }

    /// Returns the image or snapshot that the request names, unless it is an image that Flashpan ships.
    fn custom_image(&self) -> Option<&str> {
        let name = self.requirements.as_ref()?.node_requirements.images.first()?;
        shipped::find(name).is_none().then_some(name)
    }
}

impl AcceptedRun<'_> {
    fn new(count: &AtomicUsize) -> AcceptedRun<'_> {
        count.fetch_add(1, Ordering::Relaxed);
        AcceptedRun(count)
    }
}

impl Drop for AcceptedRun<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
