//! This module turns the names of system calls into seccompiler's rules.

use std::collections::BTreeMap;

use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};
use syscalls::Sysno;

/// `Rules` maps a call's number to the rules of which one must match. A call with no rules always matches.
pub(super) type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// A `Condition` is the index of a call's argument, a comparison, and the value to compare the argument with.
pub(super) type Condition = (u8, SeccompCmpOp, libc::c_int);

/// Returns the names in a list, which are separated by white space. Lines that start with `#` are comments.
pub(super) fn names(list: &str) -> impl Iterator<Item = &str> {
    list.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace)
}

/// Returns a call's number, or `None` if this architecture lacks the call.
pub(super) fn number(name: &str) -> Option<i64> {
    name.parse::<Sysno>().ok().map(|call| call.id().into())
}

/// Returns rules that match these calls whatever their arguments are.
pub(super) fn unconditional<'a>(names: impl Iterator<Item = &'a str>) -> Rules {
    names.filter_map(number).map(|call| (call, vec![])).collect()
}

/// Returns a comparison that looks only at these bits of an argument.
pub(super) fn masked(bits: libc::c_int) -> SeccompCmpOp {
    SeccompCmpOp::MaskedEq(bits.unsigned_abs().into())
}

/// Returns a rule that matches when all of the conditions hold.
pub(super) fn rule(conditions: &[Condition]) -> SeccompRule {
    let conditions = conditions.iter().map(|(argument, operator, value)| {
        SeccompCondition::new(
            *argument,
            SeccompCmpArgLen::Dword,
            operator.clone(),
            value.cast_unsigned().into(),
        )
        .expect("the argument numbers are below six")
    });
    SeccompRule::new(conditions.collect()).expect("every rule has a condition")
}
