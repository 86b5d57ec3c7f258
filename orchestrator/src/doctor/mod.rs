//! `flashpan doctor` says which tiers work on this host, and how to fix those that do not.

mod production;
mod tiers;

use std::path::PathBuf;

use anyhow::Result;
use flashpan_host::HostError;
use flashpan_host::store::cache::Cache;
use flashpan_host::store::home::Home;
use flashpan_image::ImageCatalog;
use flashpan_runtime::Tiers;
use flashpan_types::policy::Tier;
use serde_json::json;

use self::production::ProductionCheck;
use self::tiers::{TierFinding, examine_tier};
use crate::config::Config;

/// These are the arguments of `flashpan doctor`.
#[derive(Debug, clap::Args)]
pub struct DoctorArgs {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Also check that the host and the configuration are fit for strangers' code, and exit with 1 if not
    #[arg(long)]
    production: bool,
    /// The server's configuration, with its runtime and its label
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// Runs `flashpan doctor`. It exits with 1 if no tier works that Flashpan would choose by itself, or if a check for
/// production fails.
pub async fn main(args: DoctorArgs) -> Result<u8> {
    let cache = Cache::open()?;
    let home = Home::open()?;
    let config = Config::load(args.config.as_deref())?;
    let tiers = Tiers::new(ImageCatalog::new(&home, cache.clone()), config.backend_settings(&home)?)?;
    let mut findings = Vec::new();
    for tier in [Tier::Vm, Tier::Container, Tier::Process] {
        findings.push(examine_tier(tier, &cache, &tiers).await);
    }
    let strongest = findings.iter().find(|finding| finding.works && finding.tier >= Tier::Container);
    let mut checks = Vec::new();
    if args.production {
        let enforced = strongest.map_or(&[][..], |finding| &finding.enforced);
        checks = production::check_all(&home, &cache, &config, enforced);
    }

    if args.json {
        let mut report = json!({"tiers": findings});
        if args.production {
            report["production"] = json!(checks);
        }
        println!("{report}");
    } else {
        print_findings(&findings);
        print_checks(&checks);
    }
    let is_fit = strongest.is_some() && checks.iter().all(|check| check.problem.is_none());
    Ok(if is_fit { 0 } else { 1 })
}

fn print_findings(findings: &[TierFinding]) {
    for TierFinding { tier, works, enforced, problems } in findings {
        let verdict = if *works { format!("works: {}", enforced.join(", ")) } else { "does not work".into() };
        println!("{tier:<10} {verdict}");
        for problem in problems {
            print_problem(if *works { "note " } else { "cause" }, problem);
        }
    }
}

fn print_checks(checks: &[ProductionCheck]) {
    for ProductionCheck { name, problem } in checks {
        match problem {
            Some(problem) => {
                println!("{name:<11} is not fit for production");
                print_problem("cause", problem);
            }
            None => println!("{name:<11} ok"),
        }
    }
}

fn print_problem(label: &str, HostError { cause, cure }: &HostError) {
    println!("  {label}: {}\n  cure:  {cure}", cause.replace('\n', "\n    "));
}
