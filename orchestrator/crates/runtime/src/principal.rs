//! Who a caller is: the operator, or one API key.

use std::sync::Arc;

use flashpan_backend::TenantId;
use flashpan_host::store::keys::{ApiKey, KeyLimits};
use flashpan_types::{OwnerId, RunRules};

use crate::error::RuntimeError;

/// A key may use this percentage of each shared limit, unless it was given another.
const DEFAULT_SHARE_PERCENT: u32 = 50;
/// A key may take this percentage of what the other keys leave of a shared limit, unless its share is larger.
const PERCENT_OF_REST: u32 = 75;

/// A `Principal` is a caller whose identity is established, with the rules and limits that bind it.
///
/// There is no default, so nothing becomes the operator for lack of information.
#[derive(Debug)]
pub struct Principal {
    id: OwnerId,
    kind: PrincipalKind,
    /// The error says why a key's ceilings cannot be merged with the server's. Until they can, it runs nothing.
    rules: Result<Arc<RunRules>, String>,
}

#[derive(Debug)]
enum PrincipalKind {
    /// The operator calls with the server's own key, or from the command line.
    Operator,
    /// This key was made by `flashpan key create`.
    Key(Box<ApiKey>),
}

impl Principal {
    /// Returns the operator, under the given id.
    pub fn operator(id: OwnerId, rules: Arc<RunRules>) -> Principal {
        Principal { id, kind: PrincipalKind::Operator, rules: Ok(rules) }
    }

    /// Returns the holder of `key`, who is bound by the key's own ceilings as well as by `server_rules`.
    pub fn for_key(key: ApiKey, server_rules: &RunRules) -> Principal {
        let rules = server_rules.for_key(&key.ceilings).map(Arc::new).map_err(|error| {
            format!(
                "the ceilings of the key {} do not fit the server's: {error}. `flashpan key set` changes them",
                key.name
            )
        });
        Principal { id: key.id(), kind: PrincipalKind::Key(Box::new(key)), rules }
    }

    /// Returns the id that receipts and stored things carry.
    pub fn id(&self) -> &OwnerId {
        &self.id
    }

    /// Returns the tenant that this caller's sandboxes belong to.
    pub fn tenant(&self) -> TenantId {
        match self.kind {
            PrincipalKind::Operator => TenantId::Operator,
            PrincipalKind::Key(_) => TenantId::Key(self.id.clone()),
        }
    }

    /// Says whether this is the operator, and not a created key.
    pub fn is_operator(&self) -> bool {
        matches!(self.kind, PrincipalKind::Operator)
    }

    /// Returns the stored key, which the operator does not have.
    pub fn key(&self) -> Option<&ApiKey> {
        match &self.kind {
            PrincipalKind::Operator => None,
            PrincipalKind::Key(key) => Some(key),
        }
    }

    /// Says whether this is a key that has been revoked.
    pub fn is_revoked(&self) -> bool {
        self.key().is_some_and(|key| key.revoked.is_some())
    }

    /// Returns the rules that this caller's requests are validated against.
    pub fn rules(&self) -> Result<&Arc<RunRules>, RuntimeError> {
        self.rules.as_ref().map_err(|cause| RuntimeError::KeyUnavailable(cause.clone()))
    }

    /// Returns the limits that were set for this key. The operator has none.
    pub fn limits(&self) -> KeyLimits {
        self.key().map(|key| key.quota).unwrap_or_default()
    }

    /// Returns how many programs this caller may have running at once.
    pub fn max_running(&self) -> usize {
        self.limits().max_running.map_or(usize::MAX, |limit| limit as usize)
    }

    /// Returns how much of a limit that all callers share this caller may use.
    pub fn share_of(&self, server_limit: usize) -> usize {
        server_limit.saturating_mul(self.share_percent() as usize).div_ceil(100)
    }

    /// Returns the caller's share of a limit, of which other callers hold `held_by_others` now.
    ///
    /// Shares may add up to more than the limit. So a key also leaves a part of whatever the others have left, and
    /// several keys that take all they can still leave some for the next.
    pub fn share_beside(&self, server_limit: usize, held_by_others: usize) -> usize {
        let rest = server_limit.saturating_sub(held_by_others);
        self.share_of(server_limit).min(part_of_rest(rest, self.percent_of_rest()))
    }

    /// Returns the percentage that this caller may take of what the others leave.
    pub(crate) fn percent_of_rest(&self) -> u32 {
        self.share_percent().max(PERCENT_OF_REST)
    }

    fn share_percent(&self) -> u32 {
        self.key().map_or(100, |key| key.quota.share.unwrap_or(DEFAULT_SHARE_PERCENT))
    }
}

/// Returns `percent` of `rest`, rounded down. The last unit can be had too.
pub(crate) fn part_of_rest(rest: usize, percent: u32) -> usize {
    (rest.saturating_mul(percent as usize) / 100).max(rest.min(1))
}
