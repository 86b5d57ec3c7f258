//! What this node has to offer the others.

use std::sync::Arc;
use std::time::Duration;

use flashpan_runtime::{Engine, Error};

use super::Mirror;
use super::calls::Needs;

#[derive(Debug, Clone)]
pub struct Host {
    pub engine: Arc<Engine>,
    pub mirror: Arc<Mirror>,
}

impl Host {
    /// Asking readies the images, so a refusal may pass.
    pub async fn can_serve(&self, Needs { owner, is_created, tier, images }: &Needs) -> Result<(), Error> {
        let tenants = &self.engine.tenants;
        let key = tenants.refresh().map(|()| tenants.get(owner)).map_err(Error::Broken)?;
        if key.key.is_some() != *is_created || key.is_revoked() || key.fault.is_some() {
            return Err(Error::Full("this node does not serve that key".into()));
        }
        for image in images {
            if !self.mirror.has_image(image, Duration::ZERO).await {
                return Err(Error::ImagePreparing {
                    name: image.clone(),
                    work: "copied from another node".into(),
                });
            }
            self.engine.ready(*tier, image, owner).await?;
        }
        Ok(())
    }
}
