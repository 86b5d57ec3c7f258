//! The operator's AppArmor profile or SELinux label, checked before any program counts on it.

use std::fs;

use flashpan_protocol::SecurityLabel;

use crate::error::HostError;

/// Returns the name that a result lists in `enforced` for this kind of label.
pub fn name(label: &SecurityLabel) -> &'static str {
    match label {
        SecurityLabel::AppArmor(_) => "apparmor",
        SecurityLabel::SeLinux(_) => "selinux",
    }
}

/// Fails unless the kernel enforces the label. A label whose violations are only logged would confine nothing.
pub fn check(label: &SecurityLabel) -> Result<(), HostError> {
    let file_holds =
        |path: &str, value: &str| fs::read_to_string(path).is_ok_and(|text| text.trim() == value);
    let (cause, cure) = match label {
        SecurityLabel::AppArmor(_) if !file_holds("/sys/module/apparmor/parameters/enabled", "Y") => (
            "this kernel does not run AppArmor".into(),
            "enable it, or take `apparmor_profile` out of the configuration",
        ),
        SecurityLabel::AppArmor(profile) if !is_profile_enforced(profile) => (
            format!("the AppArmor profile {profile:?} is not loaded in enforce mode"),
            "load it with `sudo apparmor_parser -r FILE`",
        ),
        SecurityLabel::SeLinux(_) if !file_holds("/sys/fs/selinux/enforce", "1") => (
            "SELinux is not enforcing".into(),
            "run `sudo setenforce 1`, or take `selinux_label` out of the configuration",
        ),
        SecurityLabel::SeLinux(context) if fs::write("/sys/fs/selinux/context", context).is_err() => {
            (format!("the SELinux policy has no context {context:?}"), "correct `selinux_label`")
        }
        _ => return Ok(()),
    };
    Err(HostError::new(cause, cure))
}

/// Returns whether an AppArmor profile is loaded in enforce mode.
///
/// Only root may list the profiles, but anyone may pick one for a thread's next `exec` and read it back.
fn is_profile_enforced(profile: &str) -> bool {
    const NEXT_EXEC_LABEL: &str = "/proc/thread-self/attr/apparmor/exec";
    let probe = || {
        fs::write(NEXT_EXEC_LABEL, format!("exec {profile}"))
            .and_then(|()| fs::read_to_string(NEXT_EXEC_LABEL))
    };
    let answer = std::thread::scope(|scope| scope.spawn(probe).join());
    matches!(answer, Ok(Ok(label)) if label.trim_end() == format!("{profile} (enforce)"))
}
