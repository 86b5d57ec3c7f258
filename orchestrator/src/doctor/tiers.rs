//! Finding out whether a tier works on this host.
//!
//! A tier is said to work only once a program has run on it, and nothing is built for that.

use anyhow::{Result, ensure};
use flashpan_backend::Stdin;
use flashpan_backend::firecracker::probe;
use flashpan_backend::firecracker::release::FirecrackerRelease;
use flashpan_confine::idmap::IdMap;
use flashpan_host::helper::{self, IMAGE_ID_MAP};
use flashpan_host::store::cache::Cache;
use flashpan_host::{HostError, setup_host_cure, tools};
use flashpan_image::{BASE, kernel, shipped};
use flashpan_runtime::{Capacity, HostResources, Principal, Proxy, Queueing, Runner, Scheduler, Tiers};
use flashpan_server::wire::ExecuteRequest;
use flashpan_types::Status;
use flashpan_types::policy::Tier;
use serde::Serialize;

use crate::local_user::local_user_id;

/// A `TierFinding` is what `flashpan doctor` learned about one tier.
#[derive(Debug, Serialize)]
pub struct TierFinding {
    pub tier: Tier,
    pub works: bool,
    /// The controls that held for the test program.
    pub enforced: Vec<&'static str>,
    /// Why the tier does not work, or else what would make it stronger.
    pub problems: Vec<HostError>,
}

/// Checks what `tier` needs, and if all is there, runs a program on it.
pub async fn examine_tier(tier: Tier, cache: &Cache, tiers: &Tiers) -> TierFinding {
    let mut problems = Vec::new();
    if tier.has_image() {
        problems.extend(
            check_prerequisites(tier, cache).into_iter().filter_map(Result::err).map(into_host_error),
        );
        if problems.is_empty() {
            problems.extend(missing_setup(tier, cache));
        }
    }
    if problems.is_empty() {
        let weaknesses = weaknesses(tier, tiers);
        match run_test_program(tier, tiers.clone()).await {
            Ok(enforced) => return TierFinding { tier, works: true, enforced, problems: weaknesses },
            Err(error) => problems.push(into_host_error(error)),
        }
    }
    TierFinding { tier, works: false, enforced: Vec::new(), problems }
}

fn has_base_image(cache: &Cache) -> bool {
    shipped::find(BASE).is_some_and(|base| matches!(base.current(cache), Ok(Some(_))))
}

fn check_prerequisites(tier: Tier, cache: &Cache) -> Vec<Result<()>> {
    let mut checks = vec![helper::check_namespaces()];
    if !has_base_image(cache) {
        checks.push(tools::require("building the base image", tools::FOR_IMAGES).map_err(Into::into));
    }
    if tier == Tier::Vm {
        checks.push(probe::check_host().map_err(Into::into));
        checks.push(FirecrackerRelease::find(cache).map(drop));
        if !kernel::is_ready(cache) {
            checks.push(tools::require("building the guest kernel", tools::FOR_KERNEL).map_err(Into::into));
        }
    }
    checks
}

/// Returns what `flashpan setup` has yet to build or fetch for `tier`.
fn missing_setup(tier: Tier, cache: &Cache) -> Option<HostError> {
    let parts = [
        ("the base image", has_base_image(cache)),
        ("the guest kernel", tier != Tier::Vm || kernel::is_ready(cache)),
        ("Firecracker", tier != Tier::Vm || matches!(FirecrackerRelease::find(cache), Ok(Some(_)))),
    ];
    let missing: Vec<_> = parts.iter().filter(|(_, present)| !present).map(|(name, _)| *name).collect();
    let cause = format!("the host looks fit, but this is not set up yet: {}", missing.join(", "));
    (!missing.is_empty()).then(|| HostError::new(cause, "run `flashpan setup`"))
}

/// Returns what this host lacks that would make a working tier stronger.
fn weaknesses(tier: Tier, tiers: &Tiers) -> Vec<HostError> {
    let mut weaknesses: Vec<_> = tiers.missing_enforcement(tier).into_iter().collect();
    if tier == Tier::Container && *IMAGE_ID_MAP == IdMap::Single {
        let cause = "you have no subordinate uids, so programs run under your own";
        weaknesses.push(HostError::new(cause, setup_host_cure()));
    }
    weaknesses
}

/// Runs a small program on `tier`, and returns the controls that were enforced on it.
async fn run_test_program(tier: Tier, tiers: Tiers) -> Result<Vec<&'static str>> {
    let choice = tiers.choose(Some(tier), None, BASE).await?;
    let scheduler = Scheduler::start(tiers, choice, &[], Capacity::ONE, HostResources::default()).await?;
    let runner = Runner::new(scheduler, Proxy::default());
    let caller = Principal::operator(local_user_id(), Default::default());
    let (spec, _) = ExecuteRequest { code: "print(6*7)".into(), ..ExecuteRequest::default() }
        .into_run_spec(caller.rules()?)?;
    let mut output = Vec::new();
    let mut run = runner.admit(&caller, None, spec, Queueing::Bounded).await?;
    let outcome = run.execute(Stdin::EMPTY, &mut |_, bytes| output.extend(bytes)).await?;
    let output = String::from_utf8_lossy(&output);
    ensure!(
        outcome.status == Status::Ok && output == "42\n",
        "a test program ended in {:?}: {output:?}",
        outcome.status
    );
    Ok(outcome.enforced)
}

/// Gives a general cure to an error that has none of its own.
fn into_host_error(error: anyhow::Error) -> HostError {
    error.downcast().unwrap_or_else(|error| {
        HostError::new(
            format!("{error:#}"),
            "see to the cause above; `flashpan setup --clean` then rebuilds everything",
        )
    })
}
