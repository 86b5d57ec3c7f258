//! Restricts a policy to what a cell can offer.

use flashpan_types::policy::{InvalidRequest, Policy, RequestedPolicy};

/// Takes the network and the shares out of `policy`, because a cell has neither.
///
/// What came from the server's defaults is dropped silently. What the caller `requested` is an error.
pub fn remove_network_and_shares(
    policy: &mut Policy,
    requested: &RequestedPolicy,
) -> Result<(), InvalidRequest> {
    let RequestedPolicy { network, filesystem, .. } = requested.clone().with_level_expanded();
    let hosts_and_shares = [network.allow, filesystem.read_only, filesystem.read_write];
    if hosts_and_shares.iter().flatten().any(|list| !list.is_empty())
        || network.secrets.is_some_and(|list| !list.is_empty())
    {
        return Err(InvalidRequest::policy(
            "a program that is being judged has no network and no shares; take them out of the policy",
        ));
    }
    policy.network.allow.clear();
    policy.network.secrets.clear();
    policy.shares.clear();
    Ok(())
}
