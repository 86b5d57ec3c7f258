//! Reports this node's load to the other nodes, and answers their queries.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use anyhow::Result;
use axum::body::Body;
use axum::extract::Request;
use flashpan_cluster::nodes::LoadReport;
use flashpan_cluster::queries::NodeQuery;
use flashpan_runtime::long_lived::ReportedState;
use serde_json::{Value, json};

use super::credentials::credential_owner;
use super::router::ClusterRouter;

impl ClusterRouter {
    /// Starts answering other nodes' queries and reporting this node's load, for as long as the router lives.
    pub async fn answer_peers(self: &Arc<Self>) -> Result<()> {
        let node = &self.relay.node;
        let router = Arc::downgrade(self);
        node.serve_queries(move |query| answer(router.clone(), query)).await?;

        node.send_heartbeat(&self.load_report()).await?;
        let router = Arc::downgrade(self);
        tokio::spawn(Arc::clone(node).run_heartbeats(move || {
            let router = router.upgrade()?;
            (!router.relay.jobs.is_stopping()).then(|| router.load_report())
        }));
        Ok(())
    }

    fn load_report(&self) -> LoadReport {
        let ClusterRouter { relay, local, .. } = self;
        // The revision is read before the load, so that a report that acknowledges a drain counts all earlier work.
        let drain_revision = relay.cluster().drain_revision(&relay.node.id);
        let load = local.scheduler.load();
        let sandboxes = local.sandboxes.known();
        let count = |state| sandboxes.iter().filter(|sandbox| sandbox.state() == state).count();
        LoadReport {
            version: env!("CARGO_PKG_VERSION").into(),
            tier: local.scheduler.default_tier(),
            running: load.running,
            max_running: local.scheduler.capacity().running,
            queued: load.waiting,
            samples: relay.jobs.leased_samples(),
            builds: local.templates.as_ref().map_or(0, |templates| templates.active_build_count()),
            sandboxes: count(ReportedState::Running),
            paused: count(ReportedState::Paused),
            memory_available_mib: local.memory.available_mib.load(Ordering::Relaxed),
            drain_revision,
        }
    }
}

async fn answer(router: Weak<ClusterRouter>, query: NodeQuery) -> Value {
    let Some(router) = router.upgrade() else { return Value::Null };
    let ClusterRouter { relay, local, .. } = &*router;
    match query {
        NodeQuery::Ping => json!(relay.node.process_id),
        NodeQuery::Capacity(requirements) => {
            let can_serve =
                relay.jobs.accepts_work() && relay.services.check_requirements(&requirements).await.is_ok();
            json!(can_serve.then(|| relay.load_factor()))
        }
        NodeQuery::FindResource { owner, name, request_key } => {
            json!(local.find(&owner, name.as_deref(), request_key.as_deref()))
        }
        NodeQuery::AuthorizeRequest { method, uri, headers } => {
            let mut request = Request::builder().method(&*method).uri(uri);
            for (name, value) in headers {
                request = request.header(name, value);
            }
            json!(request.body(Body::empty()).ok().and_then(|request| credential_owner(local, &request)))
        }
    }
}
