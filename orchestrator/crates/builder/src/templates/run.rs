//! Following a plan, with the meaning that E2B gives its steps.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use flashpan_host::store::cache::Entry;
use flashpan_image::oci::{CPUS_LABEL, Descriptor, MEMORY_LABEL, OWNER_LABEL, READY_LABEL, START_LABEL};
use flashpan_image::tree::Allowance;
use flashpan_protocol::Stream;
use flashpan_runtime::BuildSandboxes;
use flashpan_types::policy::quote;
use tokio::task::block_in_place;

use super::job::Job;
use super::plan::{Action, Base, Plan};
use super::{Templates, archive};
use crate::stage::Stage;
use crate::steps::{Maker, Target};
use crate::words::Lexer;

/// What a template may unpack to.
const MAX_SIZE_MIB: u32 = 16 << 10;
const DEFAULT_USER: &str = "user";

/// Runs `$1` in a login shell, which is Bash if the image has it. Debian's profile would drop the image's `PATH`.
const LOGIN: &str = r#"shell=/bin/bash; [ -x $shell ] || shell=/bin/sh
exec $shell -l -c '[ "$PATH" = "$1" ] || PATH=$1:$PATH; eval "shift 2; $2"' $shell "$PATH" "$1""#;

fn script(text: &str, args: &[&str]) -> Vec<String> {
    ["/bin/sh", "-c", text, "sh"].iter().chain(args).map(|word| (*word).into()).collect()
}

/// Only `$NAME` and `${NAME…}` mean anything here: the client has dealt with quotes.
fn expand(stage: &Stage, text: &str) -> Result<String> {
    let mut variables = stage.variables();
    variables.entry("HOME".into()).or_insert("/root".into());
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\'', r"\'");
    Lexer { escape: '\\', variables: &variables }.expand(&escaped)
}

impl Templates {
    /// Returns the stored image, and what holds its tree in the cache. The caller holds the store, and removes `dir`.
    pub(super) async fn follow(
        &self,
        job: &Arc<Job>,
        plan: &Plan,
        dir: &Path,
    ) -> Result<(Descriptor, Option<Entry>)> {
        let room = Allowance::new(Some(MAX_SIZE_MIB));
        let (tier, limits, network) = (self.tier, &job.limits, &job.network);
        let mut output =
            |stream, bytes: Vec<u8>| job.state().journal.print(usize::from(stream == Stream::Stderr), &bytes);
        let mut maker = Maker {
            tiers: &self.tiers,
            sandboxes: &BuildSandboxes {
                id: &job.record,
                tier,
                limits,
                network,
                proxy: &self.proxy,
                memory_monitor: &self.resources.memory,
            },
            owner: Some(&job.owner),
            use_cache: !plan.force,
            allowance: room,
            output: &mut output,
        };

        let (Base::Image(base, _) | Base::Template(base)) = &plan.base;
        let text = format!("FROM {base}");
        job.begin_step("base", &text);
        let start = self.open_base(job, &plan.base, room).await.context(text.clone())?;
        let mut stage = Stage::new(&self.tiers.images.store, dir.into(), start.contents)?;
        (stage.starts_at_home, stage.room) = (true, Some(room));
        if !start.has_user {
            let added = add_account(&mut maker, &mut stage, &[DEFAULT_USER, "sudo"]).await;
            added.with_context(|| {
                format!("{text}: adding the account `user`, which takes /bin/sh and its usual tools")
            })?;
        }
        stage.contents.config.config.user = DEFAULT_USER.into();

        for (number, step) in (1..).zip(&plan.steps) {
            job.begin_step(number, &format!("[{number}/{}] {}", plan.steps.len(), step.text));
            maker.use_cache &= !step.force;
            take(&mut maker, &mut stage, &step.action)
                .await
                .with_context(|| format!("step {number} ({})", step.text))?;
        }

        job.begin_step("finalize", "finishing");
        as_root(&mut maker, &mut stage, script(include_str!("finish.sh"), &[])).await.context("finishing")?;
        label(&mut stage, job, plan);
        maker.finish(&mut stage).await.context("finishing")
    }
}

async fn take(maker: &mut Maker<'_>, stage: &mut Stage, action: &Action) -> Result<()> {
    let current = stage.contents.config.config.user.clone();
    match action {
        Action::Run { command, user } => {
            maker.run(stage, script(LOGIN, &[command]), user.as_ref().unwrap_or(&current)).await?;
        }
        Action::Copy { upload, source, destination, owner, mode } => {
            let out = maker.tiers.images.store.stage()?.into_file();
            // Not on a thread of its own, which would go on after a cancelled build has given up its turn.
            let parcel = block_in_place(|| archive::select(upload.open()?, source, out))?;
            let (written, chown) = (expand(stage, destination)?, Some(owner.clone().unwrap_or(current)));
            maker
                .copy(
                    stage,
                    parcel,
                    Target { written, chown, mode: *mode, keeps_owners: false, has_wildcard: false },
                )
                .await?;
        }
        Action::Env(pairs) => {
            let mut room = 1usize << 20;
            let mut within_room = |value: String| {
                room = room
                    .checked_sub(value.len())
                    .context("its values expand to over 1 MiB; put them in a file")?;
                Ok(value)
            };
            let values = pairs
                .iter()
                .map(|(_, value)| expand(stage, value).and_then(&mut within_room))
                .collect::<Result<Vec<_>>>()?;
            for ((name, _), value) in pairs.iter().zip(values) {
                stage.contents.config.config.set_variable(name, &value);
            }
        }
        Action::Workdir(path) => {
            let path = expand(stage, path)?;
            maker.enter(stage, &path).await?;
        }
        Action::User(text) => {
            let name = text.split(':').next().unwrap_or_default();
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
            ensure!(
                (1..=32).contains(&name.len()) && name.chars().all(is_plain) && !name.starts_with(['-', '.']),
                "{} is no user; give a name or a number",
                quote(text)
            );
            if !["root", DEFAULT_USER].contains(&name) && name.parse::<u64>().is_err() {
                add_account(maker, stage, &[name]).await?;
            }
            stage.contents.config.config.user.clone_from(text);
        }
    }
    stage.contents.config.check()
}

async fn add_account(maker: &mut Maker<'_>, stage: &mut Stage, args: &[&str]) -> Result<()> {
    as_root(maker, stage, script(include_str!("account.sh"), args)).await
}

/// From the root, since a step may have removed the working directory.
async fn as_root(maker: &mut Maker<'_>, stage: &mut Stage, argv: Vec<String>) -> Result<()> {
    let working_dir = std::mem::replace(&mut stage.contents.config.config.working_dir, "/".into());
    let ran = maker.run(stage, argv, "").await;
    stage.contents.config.config.working_dir = working_dir;
    ran
}

fn label(stage: &mut Stage, job: &Job, plan: &Plan) {
    let labels = &mut stage.contents.config.config.labels;
    if plan.start.is_some() || plan.ready.is_some() {
        // The two go together, so a new one ends both of the base's.
        labels.retain(|label, _| label != START_LABEL && label != READY_LABEL);
    }
    let named = [
        (OWNER_LABEL, Some(job.owner.to_string())),
        (START_LABEL, plan.start.clone()),
        (READY_LABEL, plan.ready.clone()),
        (CPUS_LABEL, job.size.cpus.map(|count| count.to_string())),
        (MEMORY_LABEL, job.size.memory_mib.map(|mib| mib.to_string())),
    ];
    labels.extend(named.into_iter().filter_map(|(label, value)| Some((label.into(), value?))));
}
