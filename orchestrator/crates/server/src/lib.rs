//! Flashpan's HTTP server: it parses a request, authenticates it, calls down and renders the answer.
//!
//! Each group of routes has a `routes` function, which takes what the group uses and returns its paths. A route declares
//! who may call it and which node of a cluster answers it (`route.rs`), and `layers.rs` wraps every route in the
//! middleware that acts on those declarations. `execute/route.rs` is the place to start reading.

#![forbid(unsafe_code)]

mod auth;
mod body;
mod connections;
mod error;
mod execute;
mod extract;
mod forward;
mod gateway;
#[cfg(test)]
mod golden_tests;
mod headers;
mod health;
mod jobs;
mod languages;
mod layers;
mod listener;
mod metrics;
mod observe;
mod openapi;
mod receipts;
mod refusal_log;
mod relay;
mod revoked_keys;
mod route;
mod run_code;
mod sandboxes;
mod source;
mod templates;
pub mod text;
pub mod tls;
pub mod wire;

use std::sync::Arc;

use axum::Router;
use flashpan_builder::templates::TemplateService;
use flashpan_eval::LocalJobs;
use flashpan_host::memory::MemoryMeter;
use flashpan_runtime::long_lived::LongLivedSandboxes;
use flashpan_runtime::{HostResources, Principals, Runner, Toolchains};
use futures_util::future::BoxFuture;

use self::auth::Authenticator;
pub use self::auth::OperatorKey;
use self::body::BodyBudget;
pub use self::connections::ConnectionTable;
pub use self::error::ErrorBody;
use self::gateway::SandboxGateway;
pub use self::jobs::JobLine;
use self::jobs::JobsApi;
use self::layers::Layers;
pub use self::listener::{HttpListener, Tunnels};
use self::metrics::MetricSources;
use self::refusal_log::RefusalRecorder;
pub use self::relay::Relay;
use self::relay::{ClusterRouter, LocalNode};
use self::revoked_keys::RevokedKeyCleaner;
use self::sandboxes::SandboxesApi;
use self::templates::TemplatesApi;
#[cfg(feature = "fuzz")]
pub use self::{body::parse as parse_body, gateway::fuzz_connect};

/// `ServerParts` holds the running components that the routes call.
#[derive(Debug)]
pub struct ServerParts {
    pub runner: Runner,
    pub principals: Arc<Principals>,
    pub resources: HostResources,
    pub jobs: Arc<LocalJobs>,
    pub sandboxes: Arc<LongLivedSandboxes>,
    /// This is `None` if the operator has turned templates off.
    pub templates: Option<Arc<TemplateService>>,
    /// This is `None` unless the server is a node of a cluster.
    pub relay: Option<Arc<Relay>>,
    pub operator_key: OperatorKey,
    pub connections: Arc<ConnectionTable>,
    /// Whether each answered request gets a line in the log.
    pub logs_requests: bool,
}

/// Returns the router with every route, and starts the background tasks that live as long as it does.
pub fn router(parts: ServerParts) -> BoxFuture<'static, anyhow::Result<Router>> {
    Box::pin(async move {
        let ServerParts { runner, principals, resources, jobs, templates, relay, .. } = parts;
        let sandboxes = parts.sandboxes;
        let scheduler = Arc::clone(&runner.scheduler);
        let cluster_jobs = relay.as_ref().map(|relay| Arc::clone(&relay.jobs));
        let replicator = relay.as_ref().map(|relay| Arc::clone(relay.replicator()));
        let authenticator =
            Arc::new(Authenticator::new(parts.operator_key, Arc::clone(&principals), replicator));
        let bodies = BodyBudget::start(MemoryMeter::of_this_process().read()?.total_mib, &scheduler);
        let gateway =
            Arc::new(SandboxGateway::new(Arc::clone(&sandboxes), Arc::clone(&authenticator), bodies.clone()));

        let revoked_key_cleaner = RevokedKeyCleaner {
            principals: Arc::clone(&principals),
            jobs: Arc::clone(&jobs),
            cluster_jobs: cluster_jobs.clone(),
            sandboxes: Arc::clone(&sandboxes),
            templates: templates.clone(),
        }
        .start();

        let mut cluster = None;
        if let Some(relay) = &relay {
            let local = LocalNode {
                scheduler: Arc::clone(&scheduler),
                memory: Arc::clone(&resources.memory),
                principals: Arc::clone(&principals),
                sandboxes: Arc::clone(&sandboxes),
                templates: templates.clone(),
                gateway: Arc::clone(&gateway),
            };
            let router = Arc::new(ClusterRouter { relay: Arc::clone(relay), local, bodies: bodies.clone() });
            router.answer_peers().await?;
            cluster = Some(router);
        }

        let routes = [
            execute::routes(runner.clone(), bodies.clone()),
            run_code::routes(runner.clone(), bodies.clone()),
            jobs::routes(JobsApi { local: Arc::clone(&jobs), cluster: cluster_jobs, bodies: bodies.clone() }),
            sandboxes::routes(SandboxesApi { sandboxes: Arc::clone(&sandboxes), bodies: bodies.clone() }),
            templates::routes(TemplatesApi {
                templates,
                sandboxes: Arc::clone(&sandboxes),
                authenticator: Arc::clone(&authenticator),
                disk: resources.disk.clone(),
                bodies: bodies.clone(),
            }),
            receipts::routes(runner.log.clone(), Arc::clone(&principals)),
            languages::routes(Toolchains::new(Arc::clone(&scheduler), Arc::clone(principals.server_rules()))),
            health::routes(Arc::clone(&scheduler), relay.clone()),
            metrics::routes(MetricSources {
                scheduler,
                resources,
                jobs,
                sandboxes,
                connections: parts.connections,
                relay,
            }),
            openapi::routes(),
        ];
        let layers = Layers {
            logs_requests: parts.logs_requests,
            refusal_log: Arc::new(RefusalRecorder::new(runner.log)),
            bodies,
            gateway,
            authenticator,
            cluster,
            revoked_key_cleaner,
        };
        Ok(layers.into_router(routes.into_iter().flatten()))
    })
}
