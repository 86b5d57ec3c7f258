//! `flashpan doctor`. A tier is said to work only once a program has run on it; nothing is built for that.

use anyhow::{Result, ensure};
use flashpan_backend::Stdin;
use flashpan_backend::firecracker::probe;
use flashpan_backend::firecracker::release::Release;
use flashpan_confine::idmap::IdMap;
use flashpan_host::helper::{self, IDS};
use flashpan_host::store::cache::Cache;
use flashpan_host::store::home::Home;
use flashpan_host::{HostError, setup_host_cure, tools};
use flashpan_image::{BASE, Images, kernel, shipped};
use flashpan_runtime::{Capacity, HostResources, Principal, Proxy, Queueing, Runner, Scheduler, Tiers};
use flashpan_server::wire::ExecuteRequest;
use flashpan_types::Status;
use flashpan_types::policy::Tier;
use serde::Serialize;

use super::config::Config;
use super::production::{self, Check};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Also check that the host and the configuration are fit for strangers' code, and exit with 1 if not
    #[arg(long)]
    production: bool,
    /// The server's configuration, with its runtime and its label
    #[arg(long, value_name = "FILE")]
    config: Option<std::path::PathBuf>,
}

#[derive(Debug, Serialize)]
struct Finding {
    tier: Tier,
    works: bool,
    enforced: Vec<&'static str>,
    /// Why it does not work, or else what would make it stronger.
    problems: Vec<HostError>,
}

/// Exits with 1 if no tier works that Flashpan would take by itself.
pub async fn doctor(options: Options) -> Result<u8> {
    let cache = Cache::open()?;
    let home = Home::open()?;
    let config = Config::load(options.config.as_deref())?;
    let tiers = Tiers::new(Images::new(&home, cache.clone()), config.walls(&home)?)?;
    let mut findings = Vec::new();
    for tier in [Tier::Vm, Tier::Container, Tier::Process] {
        findings.push(examine(tier, &cache, &tiers).await);
    }
    let strongest = findings.iter().find(|finding| finding.works && finding.tier >= Tier::Container);
    let enforced = strongest.map_or(&[][..], |finding| &finding.enforced);
    let checks = options.production.then(|| production::examine(&home, &cache, &config, enforced));
    if options.json {
        let mut report = serde_json::json!({ "tiers": findings });
        checks.iter().for_each(|checks| report["production"] = serde_json::json!(checks));
        println!("{report}");
    } else {
        for Finding { tier, works, enforced, problems } in &findings {
            let verdict =
                if *works { format!("works: {}", enforced.join(", ")) } else { "does not work".into() };
            println!("{tier:<10} {verdict}");
            problems.iter().for_each(|problem| explain(if *works { "note " } else { "cause" }, problem));
        }
        for Check { name, problem } in checks.iter().flatten() {
            println!("{name:<11} {}", if problem.is_some() { "is not fit for production" } else { "ok" });
            problem.iter().for_each(|problem| explain("cause", problem));
        }
    }
    Ok(u8::from(strongest.is_none() || checks.iter().flatten().any(|check| check.problem.is_some())))
}

fn explain(word: &str, HostError { cause, cure }: &HostError) {
    println!("  {word}: {}\n  cure:  {cure}", cause.replace('\n', "\n    "));
}

async fn examine(tier: Tier, cache: &Cache, tiers: &Tiers) -> Finding {
    let needs_image = tier.has_image();
    let checks = if needs_image { prerequisites(tier, cache) } else { Vec::new() };
    let mut problems: Vec<_> = checks.into_iter().filter_map(Result::err).map(obstacle).collect();
    if problems.is_empty() && needs_image {
        problems.extend(unbuilt(tier, cache));
    }
    if problems.is_empty() {
        match try_a_program(tier, tiers.clone()).await {
            Ok((enforced, problems)) => return Finding { tier, works: true, enforced, problems },
            Err(error) => problems.push(obstacle(error)),
        }
    }
    Finding { tier, works: false, enforced: Vec::new(), problems }
}

fn has_base(cache: &Cache) -> bool {
    shipped::find(BASE).is_some_and(|base| matches!(base.current(cache), Ok(Some(_))))
}

fn prerequisites(tier: Tier, cache: &Cache) -> Vec<Result<()>> {
    let mut checks = vec![helper::check_namespaces()];
    if !has_base(cache) {
        checks.push(tools::require("building the base image", tools::FOR_IMAGES).map_err(Into::into));
    }
    if tier == Tier::Vm {
        checks.push(probe::check_host().map_err(Into::into));
        checks.push(Release::find(cache).map(drop));
        if !kernel::is_ready(cache) {
            checks.push(tools::require("building the guest kernel", tools::FOR_KERNEL).map_err(Into::into));
        }
    }
    checks
}

fn unbuilt(tier: Tier, cache: &Cache) -> Option<HostError> {
    let parts = [
        ("the base image", has_base(cache)),
        ("the guest kernel", tier != Tier::Vm || kernel::is_ready(cache)),
        ("Firecracker", tier != Tier::Vm || matches!(Release::find(cache), Ok(Some(_)))),
    ];
    let missing: Vec<_> = parts.iter().filter(|(_, present)| !present).map(|(name, _)| *name).collect();
    let cause = format!("the host looks fit, but this is not set up yet: {}", missing.join(", "));
    (!missing.is_empty()).then(|| HostError::new(cause, "run `flashpan setup`"))
}

async fn try_a_program(tier: Tier, tiers: Tiers) -> Result<(Vec<&'static str>, Vec<HostError>)> {
    let mut notes: Vec<_> = tiers.shortfall(tier).into_iter().collect();
    if tier == Tier::Container && *IDS == IdMap::Single {
        notes.push(HostError::new(
            "you have no subordinate uids, so programs run under your own",
            setup_host_cure(),
        ));
    }
    let choice = tiers.choose(Some(tier), None, BASE).await?;
    let scheduler = Scheduler::start(tiers, choice, &[], Capacity::ONE, HostResources::default()).await?;
    let runner = Runner::new(scheduler, Proxy::default());
    let caller = Principal::operator(super::local_key(), Default::default());
    let (job, _) = ExecuteRequest { code: "print(6*7)".into(), ..ExecuteRequest::default() }
        .into_job(caller.rules()?)?;
    let mut said = Vec::new();
    let mut lease = runner.admit(&caller, None, job, Queueing::Bounded).await?;
    let outcome = lease.execute(Stdin::EMPTY, &mut |_, bytes| said.extend(bytes)).await?;
    let said = String::from_utf8_lossy(&said);
    ensure!(
        outcome.status == Status::Ok && said == "42\n",
        "a test program ended in {:?}: {said:?}",
        outcome.status
    );
    Ok((outcome.enforced, notes))
}

fn obstacle(error: anyhow::Error) -> HostError {
    error.downcast().unwrap_or_else(|error| {
        HostError::new(
            format!("{error:#}"),
            "see to the cause above; `flashpan setup --clean` then rebuilds everything",
        )
    })
}
