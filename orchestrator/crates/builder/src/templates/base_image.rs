//! Finds the image that a template starts from, or pulls it within the operator's ceiling.

use anyhow::{Context, Result, anyhow, bail, ensure};
use flashpan_egress::HostEgress;
use flashpan_image::name::Reference;
use flashpan_image::oci::{CPUS_LABEL, MEMORY_LABEL, OWNER_LABEL, READY_LABEL, START_LABEL};
use flashpan_image::pull::{self, RestrictedAccess};
use flashpan_image::store::ImageContents;
use flashpan_image::tree::UnpackLimit;
use flashpan_image::{ImageLookup, shipped};
use flashpan_types::policy::quote;

use super::build::TemplateBuild;
use super::environment::BuildEnvironment;
use super::name::TemplateName;
use super::plan::{BaseImage, RegistryLogin};
use crate::step_executor::cache_key_prefix;

/// A `ResolvedBase` is the configuration and layers that a template's first step builds on.
pub struct ResolvedBase {
    pub contents: ImageContents,
    /// This is set if the image has the account `user` and its sudo rule already.
    pub has_default_user: bool,
}

impl BuildEnvironment {
    /// Finds or pulls the base. As in E2B, an image gives its files and environment, and a template gives its working
    /// directory and commands too.
    pub(super) async fn resolve_base(
        &self,
        build: &TemplateBuild,
        base: &BaseImage,
        unpack_limit: UnpackLimit,
    ) -> Result<ResolvedBase> {
        let text = base.name();
        let name = match (TemplateName::parse(text), base) {
            (Ok(name), BaseImage::Template(_)) => name.alias().map_or(name.to_string(), String::from),
            (Ok(name), _) => name.alias().unwrap_or(text).into(),
            (Err(_), _) => text.into(),
        };
        // A template that is named after its image would otherwise be built on its own last build.
        let is_itself = matches!(base, BaseImage::Image { .. })
            && TemplateName::parse(&name).is_ok_and(|name| build.names.contains(&name));
        let local = if is_itself { None } else { self.find_local(build, &name).await? };
        let mut contents = match (local, base) {
            (Some(contents), _) => contents,
            (None, BaseImage::Image { login, .. }) => {
                self.pull(build, &name.parse()?, login.as_ref(), unpack_limit).await?
            }
            (None, BaseImage::Template(_)) => bail!("there is no template {}; build it first", quote(text)),
        };

        let settings = &mut contents.config.config;
        let is_template = matches!(base, BaseImage::Template(_)) && settings.labels.contains_key(OWNER_LABEL);
        let carried: &[_] =
            if is_template { &[MEMORY_LABEL, CPUS_LABEL, START_LABEL, READY_LABEL] } else { &[MEMORY_LABEL] };
        settings
            .labels
            .retain(|label, _| !label.starts_with("flashpan.") || carried.contains(&label.as_str()));
        if matches!(base, BaseImage::Image { .. }) {
            settings.working_dir.clear();
        }
        Ok(ResolvedBase { contents, has_default_user: shipped::find(&name).is_some() })
    }

    /// Returns the image `name` if it is on this server. Another owner's image counts as absent.
    async fn find_local(&self, build: &TemplateBuild, name: &str) -> Result<Option<ImageContents>> {
        let images = &self.tiers.images;
        let source = match images.look_up(&images.name_for(&build.owner, name)?)? {
            None => return Ok(None),
            Some(ImageLookup::Built(source)) => source,
            Some(ImageLookup::Unbuilt(recipe)) => {
                ensure!(
                    self.builds_missing_images,
                    "the image {0} is not built; run `flashpan image build {0}` on the server",
                    recipe.name
                );
                images.resolve_or_build(name).await?
            }
        };
        let contents = images.contents(&source).await?;
        Ok(self.catalog(&build.owner).can_see(&contents.config).then_some(contents))
    }

    /// Pulls an image without naming it, since the name would be the operator's. The layers are kept in the owner's
    /// build cache.
    async fn pull(
        &self,
        build: &TemplateBuild,
        reference: &Reference,
        login: Option<&RegistryLogin>,
        unpack_limit: UnpackLimit,
    ) -> Result<ImageContents> {
        let store = &self.tiers.images.store;
        let prefix = cache_key_prefix(&build.owner) + "pulled-";
        let fetched_before = store
            .step_keys(&prefix)
            .into_iter()
            .filter_map(|key| Some(store.cached_step(&key)?.blob.digest))
            .collect();
        let egress = HostEgress::new(&build.audit_id, &build.constraints.network, &self.audit_log);
        let login = login.map(|login| (login.username.clone(), login.password.clone()));
        let access = RestrictedAccess { client: egress.client(), login, fetched_before };
        let pulled = pull::pull_as(Some(access), store, reference, false, unpack_limit).await;
        let manifest = pulled.map_err(|error| {
            let Some(denial) = egress.denials().pop() else { return error };
            let (cause, flag) = match denial.reason.as_str() {
                "not_allowed" => ("is not allowed", ", start the server with `--allow-internet` if it is public"),
                "private_address" => ("has an address that is not public", ""),
                _ => return anyhow!("pulling {reference}: {}", denial.message),
            };
            anyhow!(
                "the image is not here, and {} {cause}. The operator can list it in `ceilings.policy.network.allow`{flag}, \
                 or run `flashpan image pull {reference}`",
                denial.target
            )
        })?;
        let contents = store.contents(&manifest.digest).with_context(|| format!("pulling {reference}"))?;
        for layer in &contents.layers {
            store.remember_step(&format!("{prefix}{}", layer.blob.digest.hex()), layer)?;
        }
        Ok(contents)
    }
}
