//! The flags that `image pull`, `image import` and `image build` share.

use flashpan_image::name::Reference;
use flashpan_image::tree::UnpackLimit;

/// `NewImageFlags` describe an image that is being added.
#[derive(Debug, clap::Args)]
pub struct NewImageFlags {
    /// The name that requests will use for the image
    #[arg(long, short = 't', visible_alias = "tag")]
    pub name: Option<Reference>,
    /// Let the image's Python be preloaded, which runs the image's code with power over its sandboxes
    #[arg(long)]
    pub trust: bool,
    /// The largest size that the image may unpack to (default: 32768, and 200 times its compressed size)
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_size_mib: Option<u32>,
}

impl NewImageFlags {
    /// Returns the limit on what the image unpacks to.
    pub fn size_limit(&self) -> UnpackLimit {
        UnpackLimit::new(self.max_size_mib)
    }
}
