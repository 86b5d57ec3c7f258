//! Chooses which sandboxes give their memory up. These are plain functions of what was measured.

use std::cmp::Reverse;
use std::collections::HashMap;

/// An owner that holds less loses no running sandbox. That would not help, and the shortage is then another process's
/// doing.
const MIN_HELD_MIB: u64 = 32;

/// A `Residence` says what a sandbox is doing with its memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    Active,
    /// It was paused at this time, and its files are stored.
    Frozen {
        since: u64,
    },
    /// It has been asked to store itself. It soon stops growing, but may take long to go.
    BeingStored,
    /// Its memory is on its way back.
    Dying,
}

/// A `Holder` is one sandbox as it was measured.
#[derive(Debug, Clone, Copy)]
pub struct Holder<'a> {
    pub owner: &'a str,
    pub held_mib: u64,
    pub residence: Residence,
}

/// A `Shortage` describes a host that has less than half of its spare memory left.
#[derive(Debug, Clone, Copy)]
pub struct Shortage {
    pub available_mib: u64,
    pub spare_mib: u64,
    pub available_at_eviction_mib: u64,
}

fn totals<'a>(holders: &[Holder<'a>]) -> HashMap<&'a str, u64> {
    let mut totals = HashMap::new();
    for holder in holders.iter().filter(|holder| holder.residence != Residence::Dying) {
        *totals.entry(holder.owner).or_default() += holder.held_mib;
    }
    totals
}

/// Returns the memory that is on its way back from sandboxes that are being destroyed.
pub fn returning_mib(holders: &[Holder<'_>]) -> u64 {
    holders.iter().filter(|holder| holder.residence == Residence::Dying).map(|holder| holder.held_mib).sum()
}

/// Returns the indices of the frozen sandboxes to unload for `missing_mib`, and whether they are enough. Each is the one
/// that was paused first, of the owner who then holds the most.
pub fn choose_frozen(holders: &[Holder<'_>], missing_mib: u64) -> (Vec<usize>, bool) {
    let mut totals = totals(holders);
    let mut freed_mib = returning_mib(holders);
    let paused_at = |(index, holder): (usize, &Holder<'_>)| match holder.residence {
        Residence::Frozen { since } => Some((index, since)),
        _ => None,
    };
    let mut frozen: HashMap<_, _> = holders.iter().enumerate().filter_map(paused_at).collect();
    let mut chosen = Vec::new();
    while freed_mib < missing_mib
        && let Some((&index, _)) =
            frozen.iter().max_by_key(|(index, since)| (totals[holders[**index].owner], Reverse(**since)))
    {
        let Holder { owner, held_mib, .. } = holders[index];
        frozen.remove(&index);
        totals.entry(owner).and_modify(|total| *total -= held_mib);
        freed_mib += held_mib;
        chosen.push(index);
    }
    (chosen, freed_mib >= missing_mib)
}

/// Returns the index of the sandbox to evict, which is always one of the owner who holds the most in all. If it is
/// being stored already, the host cannot wait for that, and it must be destroyed.
pub fn choose_running(holders: &[Holder<'_>], shortage: Shortage) -> Option<usize> {
    let Shortage { available_mib, spare_mib, available_at_eviction_mib } = shortage;
    if available_mib + returning_mib(holders) >= spare_mib / 2 {
        return None;
    }
    let (owner, _) = totals(holders)
        .into_iter()
        .filter(|(_, total)| *total >= MIN_HELD_MIB)
        .max_by_key(|(owner, total)| (*total, *owner))?;
    let largest = |residence| {
        let own = (0..holders.len()).filter(|&index| holders[index].owner == owner);
        own.filter(|&index| holders[index].residence == residence)
            .max_by_key(|&index| holders[index].held_mib)
    };
    let Some(being_stored) = largest(Residence::BeingStored) else { return largest(Residence::Active) };

    // The memory of a sandbox that is being stored comes back late, so more is done only while the shortage deepens.
    let step_mib = spare_mib / 8;
    let has_deepened = available_mib + step_mib <= available_at_eviction_mib;
    let next = largest(Residence::Active).filter(|&index| holders[index].held_mib >= MIN_HELD_MIB);
    match next {
        Some(next) if has_deepened => Some(next),
        _ => (available_mib + returning_mib(holders) < step_mib).then_some(being_stored),
    }
}

/// Returns the index of the sandbox to store so that `claimant` can start one of `wanted_mib`. That is done only for an
/// owner who stays within an even share of `budget_mib`, at the cost of the owner who is furthest above it.
pub fn choose_for_claimant(
    holders: &[Holder<'_>],
    can_be_stored: impl Fn(usize) -> bool,
    claimant: &str,
    wanted_mib: u64,
    budget_mib: u64,
) -> Option<usize> {
    // What is on its way back may be enough.
    if holders.iter().any(|holder| holder.residence == Residence::BeingStored) {
        return None;
    }
    let mut totals = totals(holders);
    let own_mib = totals.remove(claimant).unwrap_or(0);
    let share_mib = budget_mib / (totals.len() as u64 + 1);
    let (owner, _) = totals
        .into_iter()
        .filter(|(_, total)| own_mib + wanted_mib <= share_mib && *total > share_mib)
        .max_by_key(|(owner, total)| (*total, *owner))?;
    (0..holders.len())
        .filter(|&index| holders[index].owner == owner && holders[index].residence == Residence::Active)
        .filter(|&index| can_be_stored(index))
        .max_by_key(|&index| holders[index].held_mib)
}

#[cfg(test)]
mod tests {
    use super::Residence::*;
    use super::*;

    fn holder(owner: &str, held_mib: u64, residence: Residence) -> Holder<'_> {
        Holder { owner, held_mib, residence }
    }

    fn with_available(available_mib: u64) -> Shortage {
        Shortage { available_mib, spare_mib: 256, available_at_eviction_mib: 120 }
    }

    #[test]
    fn an_owner_with_many_small_sandboxes_pays_before_one_with_a_single_larger_one() {
        let mut holders = vec![holder("modest", 100, Active), holder("greedy", 21, Active)];
        holders.extend([holder("greedy", 20, Active); 10]);
        assert_eq!(choose_running(&holders, with_available(120)), Some(1));
    }

    #[test]
    fn nobody_pays_for_a_shortage_that_is_not_of_the_sandboxes_making() {
        assert_eq!(
            choose_running(&[holder("a", 20, Active), holder("b", 20, Active)], with_available(0)),
            None
        );
    }

    #[test]
    fn nothing_more_is_taken_while_enough_is_on_its_way_back() {
        let holders = [holder("greedy", 500, Dying), holder("modest", 100, Active)];
        assert_eq!(choose_running(&holders, with_available(50)), None);
    }

    #[test]
    fn a_sandbox_is_given_time_to_be_stored_until_the_memory_has_all_but_gone() {
        let holders = [holder("greedy", 500, BeingStored), holder("modest", 100, Active)];
        let choices = [120, 60, 20].map(|available| choose_running(&holders, with_available(available)));
        assert_eq!(choices, [None, None, Some(0)]);
    }

    #[test]
    fn an_owner_who_goes_on_growing_gives_up_its_next_sandbox_meanwhile() {
        let holders =
            [holder("greedy", 500, BeingStored), holder("greedy", 90, Active), holder("modest", 100, Active)];
        let choices = [110, 80].map(|available| choose_running(&holders, with_available(available)));
        assert_eq!(choices, [None, Some(1)]);
    }

    #[test]
    fn only_an_owner_within_its_share_takes_memory_and_only_from_one_above_it() {
        let holders =
            [holder("greedy", 300, Active), holder("greedy", 500, Active), holder("modest", 100, Active)];
        let choose =
            |claimant, wanted, budget| choose_for_claimant(&holders, |_| true, claimant, wanted, budget);
        assert_eq!([choose("modest", 400, 1000), choose("new", 300, 1000)], [Some(1); 2]);
        assert_eq!(
            [choose("modest", 401, 1000), choose("greedy", 1, 1000), choose("modest", 1, 1600)],
            [None; 3]
        );
        assert_eq!(choose_for_claimant(&holders, |index| index != 1, "modest", 1, 1000), Some(0));
    }

    #[test]
    fn frozen_sandboxes_go_oldest_first_from_the_owner_who_holds_the_most() {
        let holders = [
            holder("modest", 50, Frozen { since: 1 }),
            holder("greedy", 40, Frozen { since: 3 }),
            holder("greedy", 40, Frozen { since: 2 }),
            holder("greedy", 30, Active),
        ];
        assert_eq!(choose_frozen(&holders, 40), (vec![2], true));
        assert_eq!(choose_frozen(&holders, 100), (vec![2, 1, 0], true));
        assert_eq!(choose_frozen(&holders, 200), (vec![2, 1, 0], false));
    }
}
