//! What a node tells the others: its load, and the answers to their questions.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use anyhow::Result;
use axum::body::Body;
use axum::extract::Request;
use flashpan_cluster::calls::Question;
use flashpan_cluster::nodes::Report;
use flashpan_runtime::long_lived::State;
use serde_json::{Value, json};

use super::credentials::credential_owner;
use super::router::ClusterRouter;

impl ClusterRouter {
    /// Starts answering other nodes' questions and reporting this node's load, for as long as the router lives.
    pub async fn answer_peers(self: &Arc<Self>) -> Result<()> {
        let node = &self.relay.node;
        let router = Arc::downgrade(self);
        node.answer(move |question| answer(router.clone(), question)).await?;

        node.report(&self.load_report()).await?;
        let router = Arc::downgrade(self);
        tokio::spawn(Arc::clone(node).keep_reporting(move || {
            let router = router.upgrade()?;
            (!router.relay.jobs.is_stopping()).then(|| router.load_report())
        }));
        Ok(())
    }

    fn load_report(&self) -> Report {
        let ClusterRouter { relay, local, .. } = self;
        // The order is read before the load, so that a report that acknowledges it counts all earlier work.
        let drain_order = relay.cluster().drain_order(&relay.node.id);
        let load = local.scheduler.load();
        let sandboxes = local.sandboxes.known();
        let count = |state| sandboxes.iter().filter(|sandbox| sandbox.state() == state).count();
        Report {
            version: env!("CARGO_PKG_VERSION").into(),
            tier: local.scheduler.default_tier(),
            running: load.running,
            max_running: local.scheduler.capacity().running,
            queued: load.waiting,
            samples: relay.jobs.samples(),
            builds: local.templates.as_ref().map_or(0, |templates| templates.building()),
            sandboxes: count(State::Running),
            paused: count(State::Paused),
            memory_available_mib: local.memory.available_mib.load(Ordering::Relaxed),
            drain_order,
        }
    }
}

async fn answer(router: Weak<ClusterRouter>, question: Question) -> Value {
    let Some(router) = router.upgrade() else { return Value::Null };
    let ClusterRouter { relay, local, .. } = &*router;
    match question {
        Question::IsThere => json!(relay.node.process),
        Question::Room(needs) => {
            let can_serve = relay.jobs.is_open() && relay.host.can_serve(&needs).await.is_ok();
            json!(can_serve.then(|| relay.load_factor()))
        }
        Question::Has { owner, name, request_key } => {
            json!(local.find(&owner, name.as_deref(), request_key.as_deref()))
        }
        Question::Admits { method, uri, headers } => {
            let mut request = Request::builder().method(&*method).uri(uri);
            for (name, value) in headers {
                request = request.header(name, value);
            }
            json!(request.body(Body::empty()).ok().and_then(|request| credential_owner(local, &request)))
        }
    }
}
