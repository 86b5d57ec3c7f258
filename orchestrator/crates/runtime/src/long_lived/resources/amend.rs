//! Changing a sandbox's settings. The stored copy is changed too, or a crash would bring back rules that its owner has
//! withdrawn.

use flashpan_types::policy::{InvalidRequest, NetworkPolicy};
use serde_json::json;

use super::SandboxResources;
use crate::error::RuntimeError;
use crate::long_lived::interpreter_context::MAX_CONTEXTS;
use crate::long_lived::plan::{EgressRules, RequestedSandbox};
use crate::long_lived::record::SandboxRecord;
use crate::long_lived::state::Amendment;

impl SandboxResources {
    /// Changes the record of a running sandbox. New network rules hold at once.
    pub async fn amend_running(&mut self, amendment: Amendment) -> Result<(), RuntimeError> {
        let Amendment::Network(egress) = amendment else { return self.amend_stored(amendment) };
        let (requested, network) = self.resolve_network(egress)?;
        let before = self.has_copy().then(|| self.read_stored()).transpose()?;
        if let Some(mut stored) = before.clone() {
            stored.record.requested = requested.clone();
            self.write_stored(&stored)?;
        }
        if let Some(instance) = &mut self.instance
            && let Err(error) = instance.apply_network(network).await
        {
            if let Some(before) = &before {
                self.write_stored_or_log(before);
            }
            return Err(error);
        }
        self.requested_change(requested)(self.record_mut());
        Ok(())
    }

    /// Changes the record, and the stored copy if there is one.
    pub fn amend_stored(&mut self, amendment: Amendment) -> Result<(), RuntimeError> {
        let stored = self.has_copy().then(|| self.read_stored()).transpose()?;
        let change = self.prepare_change(amendment)?;
        if let Some(mut stored) = stored {
            change(&mut stored.record);
            self.write_stored(&stored)?;
        }
        change(self.record_mut());
        Ok(())
    }

    /// Checks an amendment, and returns what it does to a record. It does not touch the instance's connections.
    fn prepare_change(&mut self, amendment: Amendment) -> Result<RecordChange, RuntimeError> {
        Ok(match amendment {
            Amendment::Retention(seconds) => Box::new(move |record| record.lifecycle.retention = seconds),
            Amendment::AddContext(_) if self.record.contexts.len() >= MAX_CONTEXTS => {
                let message = format!("the sandbox has {MAX_CONTEXTS} contexts already; remove one");
                return Err(InvalidRequest::new("too_many", message).into());
            }
            Amendment::AddContext(context) => Box::new(move |record| record.contexts.push(context.clone())),
            Amendment::RemoveContext(id) => {
                Box::new(move |record| record.contexts.retain(|context| context.id != id))
            }
            Amendment::Network(egress) => {
                let (requested, network) = self.resolve_network(egress)?;
                if let Some(frozen) = &mut self.instance {
                    frozen.set_network_rules(network);
                }
                self.requested_change(requested)
            }
        })
    }

    /// Returns the request with new network rules, and what they come to under the owner's ceilings. It records the
    /// result in the audit log.
    fn resolve_network(
        &self,
        egress: EgressRules,
    ) -> Result<(RequestedSandbox, NetworkPolicy), RuntimeError> {
        let requested = self.record.requested.clone().with_egress(egress);
        let owner = self.context.principals.resolve(&self.record.owner)?;
        let network = requested.resolve(&owner.rules()?.constraints)?.policy.network;
        self.audit.record("network", json!({"network": network}))?;
        Ok((requested, network))
    }

    /// Returns the change that stores `requested` in a record, and the controls that the instance now has enforced.
    fn requested_change(&self, requested: RequestedSandbox) -> RecordChange {
        let enforced = match &self.instance {
            Some(instance) => instance.enforced_names(&self.record),
            None => self.record.granted.enforced.clone(),
        };
        Box::new(move |record| {
            record.requested = requested.clone();
            record.granted.enforced = enforced.clone();
        })
    }
}

/// A `RecordChange` is made to the record in memory, and to the stored one if there is one.
type RecordChange = Box<dyn Fn(&mut SandboxRecord) + Send>;
