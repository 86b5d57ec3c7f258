//! Ending what a revoked key has left running. Its requests are refused from the moment of revoking, without this.

use std::collections::{HashMap, HashSet};
use std::sync::Weak;
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_runtime::Principal;
use flashpan_types::OwnerId;
use tokio::task::block_in_place;

use super::App;

const ROUNDS: Duration = Duration::from_secs(1);
const RESPITE: Duration = Duration::from_secs(60);

async fn dismiss(app: &App, key: &Principal, purge: bool) -> Result<()> {
    let owner = key.id();
    let jobs = block_in_place(|| app.jobs.dismiss(owner, purge));
    let templates =
        block_in_place(|| app.templates.as_ref().map(|all| all.dismiss(owner, purge)).transpose());
    app.residents.dismiss(owner, purge).await?;
    if let Some(relay) = &app.relay {
        relay.jobs.dismiss(key, purge).await?;
    }
    jobs.and(templates.map(drop).map_err(Into::into))
}

/// The keys that have a job or a sandbox running.
fn busy(app: &App) -> HashSet<OwnerId> {
    let jobs =
        app.jobs.all().into_iter().filter(|job| job.watch().borrow().state == flashpan_eval::State::Running);
    let sandboxes = app
        .residents
        .known()
        .into_iter()
        .filter(|one| one.state() == flashpan_runtime::long_lived::State::Running);
    let shared = app.relay.iter().flat_map(|relay| relay.jobs.owners());
    jobs.map(|job| job.order.key.clone())
        .chain(shared)
        .chain(sandboxes.map(|one| one.record().owner.clone()))
        .collect()
}

pub(super) async fn make_rounds(app: Weak<App>) {
    let mut seen = HashMap::new();
    while let Some(app) = app.upgrade() {
        // A failure has been logged.
        let _ = app.principals.refresh();
        let revoked = app.principals.revoked();
        // A request that was let in just before may have added one since the last round.
        let busy = if revoked.is_empty() { HashSet::new() } else { busy(&app) };
        for tenant in revoked {
            let purge = tenant.key().is_some_and(|key| key.is_purged);
            let is_due = |retry: &Option<Instant>| retry.is_some_and(|at| at <= Instant::now());
            let retry = seen.entry((tenant.id().clone(), purge)).or_insert_with(|| Some(Instant::now()));
            if is_due(retry) || busy.contains(tenant.id()) {
                *retry = dismiss(&app, &tenant, purge).await.err().map(|error| {
                    tracing::warn!("clearing up after the revoked key {}: {error:#}", tenant.id());
                    Instant::now() + RESPITE
                });
            }
        }
        drop(app);
        tokio::time::sleep(ROUNDS).await;
    }
}
