//! Telling the user about the tier that a command runs on.

use flashpan_host::progress::notice;
use flashpan_runtime::{TierChoice, Tiers};
use flashpan_types::policy::Tier;

/// Says which tier was chosen, why, and what it lacks on this host.
pub fn announce_tier(tiers: &Tiers, choice: &TierChoice) {
    match (choice.tier, &choice.vm_error) {
        (Tier::Vm, _) => notice("tier vm: a jailed Firecracker microVM, restored from a snapshot"),
        (tier, Some(reason)) => notice(&format!("tier {tier}, because vm does not work here: {reason:#}")),
        (Tier::None, _) => notice("tier none: there is no isolation, and programs can do whatever you can"),
        (tier, None) => notice(&format!("tier {tier}")),
    }
    warn_of_weak_limits(tiers, choice);
}

/// Does what [`announce_tier`] does, but if the user named the tier, says only what it lacks.
pub fn announce_tier_unless_requested(tiers: &Tiers, choice: &TierChoice, requested: Option<Tier>) {
    match requested {
        Some(_) => warn_of_weak_limits(tiers, choice),
        None => announce_tier(tiers, choice),
    }
}

fn warn_of_weak_limits(tiers: &Tiers, choice: &TierChoice) {
    if choice.tier != Tier::None
        && let Some(problem) = tiers.missing_enforcement(choice.tier)
    {
        notice(&format!("limits are weaker than they could be: {problem}"));
    }
}
