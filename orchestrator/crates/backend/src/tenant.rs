//! Tenants: the callers whose sandboxes must have nothing in common.

use flashpan_types::OwnerId;

/// A `TenantId` says whom a sandbox works for. The operator is one tenant, whichever of its ids it calls under.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum TenantId {
    Operator,
    Key(OwnerId),
}
