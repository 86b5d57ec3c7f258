//! Bundles the parts of this server that run the cluster's work, and checks whether they can run a given request.

use std::sync::Arc;
use std::time::Duration;

use flashpan_eval::GradingContext;
use flashpan_runtime::{RuntimeError, Scheduler};

use crate::queries::NodeRequirements;
use crate::replication::Replicator;

/// `NodeServices` are the parts of this server that run work for the cluster.
#[derive(Debug, Clone)]
pub struct NodeServices {
    pub grading: GradingContext,
    pub replicator: Arc<Replicator>,
}

impl NodeServices {
    /// Returns this node's scheduler.
    pub fn scheduler(&self) -> &Scheduler {
        &self.grading.runner.scheduler
    }

    /// Checks that this node meets `requirements`. The check starts to prepare the images, so a later one may succeed.
    pub async fn check_requirements(&self, requirements: &NodeRequirements) -> Result<(), RuntimeError> {
        self.grading.principals.refresh().map_err(RuntimeError::SandboxFailed)?;
        let principal = self.grading.principals.resolve(&requirements.owner)?;
        if principal.is_operator() == requirements.is_api_key
            || principal.is_revoked()
            || principal.rules().is_err()
        {
            return Err(RuntimeError::Full("this node does not serve that key".into()));
        }
        for image in &requirements.images {
            if !self.replicator.wait_for_image(&requirements.owner, image, Duration::ZERO).await {
                return Err(RuntimeError::ImagePreparing {
                    name: image.clone(),
                    work: "copied from another node".into(),
                });
            }
            self.scheduler().prepare_pool(&principal, requirements.tier, image).await?;
        }
        Ok(())
    }
}
