//! The operator's AppArmor profile or SELinux label, checked before any program counts on it.

use std::fs;

use flashpan_protocol::Label;

use super::HostError;

/// Its name in `enforced`.
pub fn name(label: &Label) -> &'static str {
    match label {
        Label::AppArmor(_) => "apparmor",
        Label::SeLinux(_) => "selinux",
    }
}

/// A label that is only logged against would confine nothing.
pub fn check(label: &Label) -> Result<(), HostError> {
    let says = |path: &str, value: &str| fs::read_to_string(path).is_ok_and(|text| text.trim() == value);
    let (cause, cure) = match label {
        Label::AppArmor(_) if !says("/sys/module/apparmor/parameters/enabled", "Y") => (
            "this kernel does not run AppArmor".into(),
            "enable it, or take `apparmor_profile` out of the configuration",
        ),
        Label::AppArmor(profile) if !enforces(profile) => (
            format!("the AppArmor profile {profile:?} is not loaded in enforce mode"),
            "load it with `sudo apparmor_parser -r FILE`",
        ),
        Label::SeLinux(_) if !says("/sys/fs/selinux/enforce", "1") => (
            "SELinux is not enforcing".into(),
            "run `sudo setenforce 1`, or take `selinux_label` out of the configuration",
        ),
        Label::SeLinux(context) if fs::write("/sys/fs/selinux/context", context).is_err() => {
            (format!("the SELinux policy has no context {context:?}"), "correct `selinux_label`")
        }
        _ => return Ok(()),
    };
    Err(HostError::new(cause, cure))
}

/// Only root may list the profiles, but anyone may pick one for a thread's next `exec` and read it back.
fn enforces(profile: &str) -> bool {
    const NEXT: &str = "/proc/thread-self/attr/apparmor/exec";
    let probe = || fs::write(NEXT, format!("exec {profile}")).and_then(|()| fs::read_to_string(NEXT));
    let said = std::thread::scope(|scope| scope.spawn(probe).join());
    said.is_ok_and(|said| said.is_ok_and(|said| said.trim_end() == format!("{profile} (enforce)")))
}
