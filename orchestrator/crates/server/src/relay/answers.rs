//! What a node tells the others: its load, and the answers to their questions.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use anyhow::Result;
use axum::extract::Request;
use flashpan_cluster::calls::Question;
use flashpan_cluster::nodes::Report;
use flashpan_runtime::long_lived::State;
use flashpan_types::OwnerId;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::{Relay, visits};
use crate::App;

pub(crate) async fn attend(app: &Arc<App>) -> Result<()> {
    let Some(relay) = &app.relay else { return Ok(()) };
    let (asked, measured) = (Arc::downgrade(app), Arc::downgrade(app));
    relay.node.answer(move |question| answer(asked.clone(), question)).await?;
    relay.node.report(&report(app, relay)).await?;
    tokio::spawn(Arc::clone(&relay.node).keep_reporting(move || {
        let app = measured.upgrade()?;
        app.relay.as_ref().filter(|relay| !relay.jobs.is_stopping()).map(|relay| report(&app, relay))
    }));
    Ok(())
}

fn report(app: &App, relay: &Relay) -> Report {
    let drain_order = relay.node.cluster.drain_order(&relay.node.id);
    let (load, sandboxes) = (app.scheduler.load(), app.residents.known());
    let count = |state| sandboxes.iter().filter(|sandbox| sandbox.state() == state).count();
    Report {
        version: env!("CARGO_PKG_VERSION").into(),
        tier: app.scheduler.default_tier(),
        running: load.running,
        max_running: app.scheduler.capacity().running,
        queued: load.waiting,
        samples: relay.jobs.samples(),
        builds: app.templates.as_ref().map_or(0, |templates| templates.building()),
        sandboxes: count(State::Running),
        paused: count(State::Paused),
        memory_available_mib: app.resources.memory.available_mib.load(Ordering::Relaxed),
        drain_order,
    }
}

/// The id of the key's sandbox, snapshot or build here that has the name, or was made with the `request_key`.
pub(super) fn holding(
    app: &App,
    owner: &OwnerId,
    name: Option<&str>,
    request_key: Option<&str>,
) -> Option<String> {
    let made = request_key.and_then(|key| app.residents.made_with(owner, key));
    made.map(|sandbox| sandbox.id.clone()).or_else(|| {
        let name = name?;
        let is_build = app.templates.as_ref().is_some_and(|templates| templates.has_build(owner, name));
        let is_here = is_build || block_in_place(|| app.residents.get(name, owner)).is_ok();
        is_here.then(|| name.into()).or_else(|| app.residents.snapshot_id(name, owner))
    })
}

async fn answer(app: Weak<App>, question: Question) -> Value {
    let Some((app, relay)) = app.upgrade().and_then(|app| app.relay.clone().map(|relay| (app, relay))) else {
        return Value::Null;
    };
    match question {
        Question::IsThere => json!(relay.node.process),
        Question::Room(needs) => {
            let is_able = relay.jobs.is_open() && relay.host.can_serve(&needs).await.is_ok();
            json!(is_able.then(|| relay.busyness()))
        }
        Question::Has { owner, name, request_key } => {
            json!(holding(&app, &owner, name.as_deref(), request_key.as_deref()))
        }
        Question::Admits { method, uri, headers } => {
            let request = Request::builder().method(&*method).uri(uri);
            let request = headers.iter().fold(request, |request, (name, value)| request.header(name, value));
            json!(request.body(Default::default()).ok().and_then(|request| visits::host_of(&app, &request)))
        }
    }
}
