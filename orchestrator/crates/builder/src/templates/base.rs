//! What a template starts from: an image that is here, or one that is pulled within the operator's ceiling.

use anyhow::{Context, Result, anyhow, bail, ensure};
use flashpan_egress::Errand;
use flashpan_image::name::Reference;
use flashpan_image::oci::{CPUS_LABEL, MEMORY_LABEL, OWNER_LABEL, READY_LABEL, START_LABEL};
use flashpan_image::pull::{self, Stranger};
use flashpan_image::store::Contents;
use flashpan_image::tree::Allowance;
use flashpan_image::{Found, shipped};
use flashpan_types::policy::quote;

use super::Templates;
use super::job::Job;
use super::name::Name;
use super::plan::Base;
use crate::steps::scope;

pub struct Start {
    pub contents: Contents,
    /// It has the account `user` and its sudo rule already.
    pub has_user: bool,
}

impl Templates {
    /// As in E2B, an image gives its files and environment, and a template its directory and commands too.
    pub(super) async fn open_base(&self, job: &Job, base: &Base, room: Allowance) -> Result<Start> {
        let (Base::Image(text, _) | Base::Template(text)) = base;
        let name = match (Name::parse(text), base) {
            (Ok(name), Base::Template(_)) => name.alias().map_or(name.to_string(), String::from),
            (Ok(name), _) => name.alias().unwrap_or(text).into(),
            (Err(_), _) => text.clone(),
        };
        // A template that is named after its image would otherwise be built on its own last build.
        let is_itself =
            matches!(base, Base::Image(..)) && Name::parse(&name).is_ok_and(|name| job.names.contains(&name));
        let local = if is_itself { None } else { self.local(job, &name).await? };
        let mut contents = match (local, base) {
            (Some(contents), _) => contents,
            (None, Base::Image(_, login)) => self.pull(job, &name.parse()?, login.clone(), room).await?,
            (None, Base::Template(_)) => bail!("there is no template {}; build it first", quote(text)),
        };

        let settings = &mut contents.config.config;
        let is_template = matches!(base, Base::Template(_)) && settings.labels.contains_key(OWNER_LABEL);
        let carried: &[_] =
            if is_template { &[MEMORY_LABEL, CPUS_LABEL, START_LABEL, READY_LABEL] } else { &[MEMORY_LABEL] };
        settings
            .labels
            .retain(|label, _| !label.starts_with("flashpan.") || carried.contains(&label.as_str()));
        if matches!(base, Base::Image(..)) {
            settings.working_dir.clear();
        }
        Ok(Start { contents, has_user: shipped::find(&name).is_some() })
    }

    /// Another key's image is as good as absent.
    async fn local(&self, job: &Job, name: &str) -> Result<Option<Contents>> {
        let images = &self.tiers.images;
        let source = match images.look_up(name)? {
            None => return Ok(None),
            Some(Found::Built(source)) => source,
            Some(Found::Unbuilt(recipe)) => {
                ensure!(
                    self.builds_missing_images,
                    "the image {0} is not built; run `flashpan image build {0}` on the server",
                    recipe.name
                );
                images.source(name).await?
            }
        };
        let contents = images.contents(&source).await?;
        Ok(self.shelf(&job.owner).sees(&contents.config).then_some(contents))
    }

    /// The image gets no name, since that would be the operator's. Its layers are kept among the key's cached steps.
    async fn pull(
        &self,
        job: &Job,
        reference: &Reference,
        login: Option<(String, String)>,
        room: Allowance,
    ) -> Result<Contents> {
        let (store, prefix) = (&self.tiers.images.store, scope(&job.owner) + "pulled-");
        let proven = store
            .step_keys(&prefix)
            .into_iter()
            .filter_map(|key| Some(store.step(&key)?.blob.digest))
            .collect();
        let errand = Errand::new(&job.record, &job.network, &self.log);
        let stranger = Stranger { client: errand.client(), login, proven };
        let pulled = pull::pull_as(Some(stranger), store, reference, false, room).await;
        let manifest = pulled.map_err(|error| {
            let Some(denial) = errand.denials().pop() else { return error };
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
