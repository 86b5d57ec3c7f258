//! Executes a template's plan, with the meaning that E2B gives its steps.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use flashpan_image::oci::{CPUS_LABEL, MEMORY_LABEL, OWNER_LABEL, READY_LABEL, START_LABEL};
use flashpan_image::tree::UnpackLimit;
use flashpan_runtime::BuildSandboxes;
use flashpan_types::policy::quote;
use tokio::task::block_in_place;

use super::archive;
use super::build::TemplateBuild;
use super::environment::BuildEnvironment;
use super::plan::{BuildPlan, StepAction};
use crate::lexer::Lexer;
use crate::stage::Stage;
use crate::step_executor::{BuiltImage, CopyOptions, StepExecutor};

/// A template may unpack to this size.
const MAX_SIZE_MIB: u32 = 16 << 10;
const DEFAULT_USER: &str = "user";

/// Runs `$1` in a login shell, which is Bash if the image has it. Debian's profile would drop the image's `PATH`.
const LOGIN_SHELL_SCRIPT: &str = r#"shell=/bin/bash; [ -x $shell ] || shell=/bin/sh
exec $shell -l -c '[ "$PATH" = "$1" ] || PATH=$1:$PATH; eval "shift 2; $2"' $shell "$PATH" "$1""#;

fn shell_argv(text: &str, args: &[&str]) -> Vec<String> {
    ["/bin/sh", "-c", text, "sh"].iter().chain(args).map(|word| (*word).into()).collect()
}

/// Expands `$NAME` and `${NAME…}` in `text`. Nothing else is special, since the client has dealt with quotes.
fn expand(stage: &Stage, text: &str) -> Result<String> {
    let mut variables = stage.variables();
    variables.entry("HOME".into()).or_insert("/root".into());
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\'', r"\'");
    Lexer { escape: '\\', variables: &variables }.expand(&escaped)
}

/// Builds the plan's image in `dir`, and stores it. The caller holds the image store, and removes `dir`.
pub(super) async fn execute_plan(
    environment: &BuildEnvironment,
    build: &TemplateBuild,
    plan: &BuildPlan,
    dir: &Path,
) -> Result<BuiltImage> {
    let unpack_limit = UnpackLimit::new(Some(MAX_SIZE_MIB));
    let mut output = |stream, bytes: Vec<u8>| build.state().log.write_output(stream, &bytes);
    let mut executor = StepExecutor {
        tiers: &environment.tiers,
        sandboxes: &BuildSandboxes {
            id: &build.audit_id,
            tenant: environment.principals.resolve(&build.owner)?.tenant(),
            tier: environment.tier,
            limits: &build.constraints.limits,
            network: &build.constraints.network,
            proxy: &environment.proxy,
            memory_monitor: &environment.resources.memory,
        },
        owner: Some(&build.owner),
        use_cache: !plan.force,
        unpack_limit,
        output: &mut output,
    };

    let text = format!("FROM {}", plan.base.name());
    build.begin_step("base", &text);
    let base = environment.resolve_base(build, &plan.base, unpack_limit).await.context(text.clone())?;
    let mut stage = Stage::new(&environment.tiers.images.store, dir.into(), base.contents)?;
    stage.starts_at_home = true;
    stage.total_unpack_limit = Some(unpack_limit);
    if !base.has_default_user {
        let added = add_account(&mut executor, &mut stage, &[DEFAULT_USER, "sudo"]).await;
        added.with_context(|| {
            format!("{text}: adding the account `user`, which takes /bin/sh and its usual tools")
        })?;
    }
    stage.contents.config.config.user = DEFAULT_USER.into();

    for (number, step) in (1..).zip(&plan.steps) {
        build.begin_step(number, &format!("[{number}/{}] {}", plan.steps.len(), step.text));
        executor.use_cache &= !step.force;
        execute_step(&mut executor, &mut stage, &step.action)
            .await
            .with_context(|| format!("step {number} ({})", step.text))?;
    }

    build.begin_step("finalize", "finishing");
    run_as_root(&mut executor, &mut stage, shell_argv(include_str!("finish.sh"), &[]))
        .await
        .context("finishing")?;
    set_labels(&mut stage, build, plan);
    executor.finish(&mut stage).await.context("finishing")
}

async fn execute_step(executor: &mut StepExecutor<'_>, stage: &mut Stage, action: &StepAction) -> Result<()> {
    let current_user = stage.contents.config.config.user.clone();
    match action {
        StepAction::Run { command, user } => {
            executor
                .run(
                    stage,
                    shell_argv(LOGIN_SHELL_SCRIPT, &[command]),
                    user.as_ref().unwrap_or(&current_user),
                )
                .await?;
        }
        StepAction::Copy { upload, source, destination, owner, mode } => {
            let out = executor.tiers.images.store.stage()?.into_file();
            // A thread of its own would go on working after a cancelled build has released its permit.
            let sources = block_in_place(|| archive::extract_sources(upload.open()?, source, out))?;
            let options = CopyOptions {
                destination: expand(stage, destination)?,
                chown: Some(owner.clone().unwrap_or(current_user)),
                mode: *mode,
                keeps_owners: false,
                has_wildcard: false,
            };
            executor.copy(stage, sources, options).await?;
        }
        StepAction::Env(pairs) => set_env(stage, pairs)?,
        StepAction::Workdir(path) => {
            let path = expand(stage, path)?;
            executor.set_workdir(stage, &path).await?;
        }
        StepAction::User(text) => set_user(executor, stage, text).await?,
    }
    stage.contents.config.check()
}

/// Executes an `ENV`. Every value is expanded before any variable is set.
fn set_env(stage: &mut Stage, pairs: &[(String, String)]) -> Result<()> {
    let mut bytes_left = 1usize << 20;
    let mut values = Vec::new();
    for (_, value) in pairs {
        let value = expand(stage, value)?;
        bytes_left = bytes_left
            .checked_sub(value.len())
            .context("its values expand to over 1 MiB; put them in a file")?;
        values.push(value);
    }
    for ((name, _), value) in pairs.iter().zip(values) {
        stage.contents.config.config.set_variable(name, &value);
    }
    Ok(())
}

/// Executes a `USER`, and adds the account if it is given by a name that the image may lack.
async fn set_user(executor: &mut StepExecutor<'_>, stage: &mut Stage, text: &str) -> Result<()> {
    let name = text.split(':').next().unwrap_or_default();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    ensure!(
        (1..=32).contains(&name.len()) && name.chars().all(is_plain) && !name.starts_with(['-', '.']),
        "{} is no user; give a name or a number",
        quote(text)
    );
    if !["root", DEFAULT_USER].contains(&name) && name.parse::<u64>().is_err() {
        add_account(executor, stage, &[name]).await?;
    }
    stage.contents.config.config.user = text.into();
    Ok(())
}

async fn add_account(executor: &mut StepExecutor<'_>, stage: &mut Stage, args: &[&str]) -> Result<()> {
    run_as_root(executor, stage, shell_argv(include_str!("account.sh"), args)).await
}

/// Runs `argv` as root, in the root directory, since a step may have removed the working directory.
async fn run_as_root(executor: &mut StepExecutor<'_>, stage: &mut Stage, argv: Vec<String>) -> Result<()> {
    let working_dir = std::mem::replace(&mut stage.contents.config.config.working_dir, "/".into());
    let ran = executor.run(stage, argv, "").await;
    stage.contents.config.config.working_dir = working_dir;
    ran
}

/// Records the template's owner, commands and resources in the image's labels.
fn set_labels(stage: &mut Stage, build: &TemplateBuild, plan: &BuildPlan) {
    let labels = &mut stage.contents.config.config.labels;
    if plan.start_command.is_some() || plan.ready_command.is_some() {
        // The two commands go together, so a new value for either replaces both of the base's.
        labels.retain(|label, _| label != START_LABEL && label != READY_LABEL);
    }
    let named = [
        (OWNER_LABEL, Some(build.owner.to_string())),
        (START_LABEL, plan.start_command.clone()),
        (READY_LABEL, plan.ready_command.clone()),
        (CPUS_LABEL, build.resources.cpus.map(|count| count.to_string())),
        (MEMORY_LABEL, build.resources.memory_mib.map(|mib| mib.to_string())),
    ];
    labels.extend(named.into_iter().filter_map(|(label, value)| Some((label.into(), value?))));
}
