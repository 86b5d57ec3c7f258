//! Bundles the parts of this server that run the cluster's work, and checks whether they can run a given request.

use std::sync::Arc;
use std::time::Duration;

use flashpan_eval::GradingContext;
use flashpan_runtime::{Error, Scheduler};

use crate::calls::Needs;
use crate::replication::Mirror;

/// `NodeServices` are the parts of this server that run work for the cluster.
#[derive(Debug, Clone)]
// RENAME: NodeServices
pub struct Host {
    pub grading: GradingContext,
    // RENAME: replicator
    pub mirror: Arc<Mirror>,
}

impl Host {
    /// Returns this node's scheduler.
    pub fn scheduler(&self) -> &Scheduler {
        &self.grading.runner.scheduler
    }

    /// Checks that this node meets `requirements`. The check starts to prepare the images, so a later one may succeed.
    // RENAME: check_requirements
    pub async fn can_serve(&self, requirements: &Needs) -> Result<(), Error> {
        self.grading.principals.refresh().map_err(Error::Broken)?;
        let principal = self.grading.principals.resolve(&requirements.owner)?;
        if principal.is_operator() == requirements.is_created
            || principal.is_revoked()
            || principal.rules().is_err()
        {
            return Err(Error::Full("this node does not serve that key".into()));
        }
        for image in &requirements.images {
            if !self.mirror.has_image(image, Duration::ZERO).await {
                return Err(Error::ImagePreparing {
                    name: image.clone(),
                    work: "copied from another node".into(),
                });
            }
            self.scheduler().prepare_pool(&principal, requirements.tier, image).await?;
        }
        Ok(())
    }
}
