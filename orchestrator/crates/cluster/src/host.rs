//! What this node has to offer the others.

use std::sync::Arc;
use std::time::Duration;

use flashpan_eval::GradingContext;
use flashpan_runtime::{Error, Scheduler};

use super::Mirror;
use super::calls::Needs;

#[derive(Debug, Clone)]
pub struct Host {
    pub grading: GradingContext,
    pub mirror: Arc<Mirror>,
}

impl Host {
    /// Returns this node's scheduler.
    pub fn scheduler(&self) -> &Scheduler {
        &self.grading.runner.scheduler
    }

    /// Asking readies the images, so a refusal may pass.
    pub async fn can_serve(&self, Needs { owner, is_created, tier, images }: &Needs) -> Result<(), Error> {
        self.grading.principals.refresh().map_err(Error::Broken)?;
        let key = self.grading.principals.resolve(owner)?;
        if key.is_operator() == *is_created || key.is_revoked() || key.rules().is_err() {
            return Err(Error::Full("this node does not serve that key".into()));
        }
        for image in images {
            if !self.mirror.has_image(image, Duration::ZERO).await {
                return Err(Error::ImagePreparing {
                    name: image.clone(),
                    work: "copied from another node".into(),
                });
            }
            self.scheduler().prepare_pool(&key, *tier, image).await?;
        }
        Ok(())
    }
}
