//! The task that owns a template's build: it queues, runs under a deadline, writes the audit record and cleans up.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use flashpan_audit::{AuditLog, InProgress};
use flashpan_host::progress;
use flashpan_host::store::remove_tree;
use flashpan_image::name::Digest;
use flashpan_image::tree::UnpackLimitExceeded;
use flashpan_runtime::LayerTooLarge;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::build::TemplateBuild;
use super::build_log::LogLevel;
use super::environment::BuildEnvironment;
use super::execute::execute_plan;
use super::limits::StepConstraints;
use super::plan::BuildPlan;

/// A whole build may take this long, not counting its time in the queue.
const BUILD_TIMEOUT: Duration = Duration::from_secs(3600);

/// A `PendingAuditRecord` is a build's audit record that still lacks its outcome. If it is dropped unwritten, as when
/// the server stops, the build is recorded as cancelled, and if the server is killed, as lost.
struct PendingAuditRecord(Option<(InProgress, Value)>);

impl PendingAuditRecord {
    fn begin(log: &AuditLog, fields: Value) -> PendingAuditRecord {
        let if_lost = json!({
            "id": fields["id"], "key": fields["key"], "tier": fields["tier"], "steps": fields["steps"],
            "outcome": {"status": "lost", "digest": null},
        });
        PendingAuditRecord(Some((log.begin("build", if_lost), fields)))
    }

    fn write(&mut self, status: &str, digest: Option<String>) -> Result<()> {
        let Some((in_progress, mut fields)) = self.0.take() else { return Ok(()) };
        fields["outcome"] = json!({"status": status, "digest": digest});
        in_progress.finish(fields)
    }
}

impl Drop for PendingAuditRecord {
    fn drop(&mut self) {
        if let Err(error) = self.write("cancelled", None) {
            tracing::error!("{error:#}");
        }
    }
}

/// Takes a build from the queue to its end: ready, failed or cancelled.
pub(super) async fn run(environment: Arc<BuildEnvironment>, build: Arc<TemplateBuild>, plan: BuildPlan) {
    let mut fields = build.audit_fields();
    fields["tier"] = json!(environment.tier);
    fields["base"] = json!(plan.base.name());
    fields["steps"] = json!(plan.steps.len());
    let mut record = PendingAuditRecord::begin(&environment.audit_log, fields);
    let dir = environment.tiers.scratch_dir().join(format!("build-{}", build.audit_id));

    let listener = Arc::clone(&build);
    let building = progress::with_listener(
        Arc::new(move |text| listener.state().log.write_message(LogLevel::Info, text)),
        build_and_tag(&environment, &build, &plan, &dir),
    );
    let outcome = tokio::select! {
        biased;
        () = build.cancelled() => None,
        result = building => Some(result),
    };

    let recorded = match &outcome {
        Some(Ok(digest)) => record.write("ready", Some(digest.to_string())),
        Some(Err(_)) => record.write("error", None),
        None => record.write("cancelled", None),
    };
    drop(plan);
    let cleaned = block_in_place(|| remove_tree(&dir).and(environment.trim_build_cache(&build.owner)));
    if let Err(error) = recorded.and(cleaned) {
        tracing::error!("after a template's build: {error:#}");
    }
    build.finish(match outcome {
        Some(Ok(_)) => None,
        Some(Err(error)) => Some(failure_message(&error)),
        None => Some("the build was cancelled, because its template was built again or deleted".into()),
    });
}

/// Waits for a permit, builds the image in `dir`, and gives the image the build's tags.
async fn build_and_tag(
    environment: &BuildEnvironment,
    build: &TemplateBuild,
    plan: &BuildPlan,
    dir: &Path,
) -> Result<Digest> {
    let _permit = environment.running_builds.acquire(&*environment.principals.resolve(&build.owner)?).await;
    let owner = environment.principals.resolve(&build.owner)?;
    let current = StepConstraints::new(&owner.rules()?.constraints, build.resources)?;
    ensure!(
        current.is_same_as(&build.constraints),
        "the key's ceilings have changed since this build was opened; build it again"
    );
    environment.resources.disk.check_home_and_cache(0)?;
    // The key's other builds may have used up its room since this one was opened.
    block_in_place(|| environment.check_room(&build.owner, &build.names))?;
    let _hold = block_in_place(|| environment.tiers.images.store.hold())?;
    let image = tokio::time::timeout(BUILD_TIMEOUT, execute_plan(environment, build, plan, dir))
        .await
        .map_err(|_| anyhow!("the build took more than an hour; build a part as a template of its own"))??;
    // An image gets a name only if the audit log can record its build.
    environment.audit_log.check_writable()?;
    let catalog = environment.catalog(&build.owner);
    if let Err(error) = block_in_place(|| catalog.add_build(&build.names, &image.manifest, &build.id)) {
        catalog.discard_unnamed(&image.manifest.digest)?;
        return Err(error.into());
    }
    Ok(image.manifest.digest.clone())
}

/// Formats an error and its causes for the template's owner, who cannot follow advice that names a command-line flag.
fn failure_message(error: &anyhow::Error) -> String {
    const ADVICE: &str = "make the template smaller";
    let describe = |cause: &(dyn std::error::Error + 'static)| {
        if let Some(exceeded) = cause.downcast_ref::<UnpackLimitExceeded>() {
            format!("{}; {ADVICE}", exceeded.problem())
        } else if cause.is::<LayerTooLarge>() {
            format!("{}; {ADVICE}", LayerTooLarge::PROBLEM)
        } else {
            cause.to_string()
        }
    };
    error.chain().map(describe).collect::<Vec<_>>().join(": ")
}

#[cfg(test)]
mod tests {
    use flashpan_image::tree::UnpackLimit;

    use super::*;

    #[test]
    fn a_size_limit_is_explained_without_a_command_line_flag() {
        assert_eq!(
            failure_message(&UnpackLimit::exceeded(1 << 20).context("step 1")),
            "step 1: it unpacks to more than the 1 MiB allowed for it; make the template smaller"
        );
        assert_eq!(
            failure_message(&anyhow!(LayerTooLarge).context("step 1")),
            "step 1: the step's files are too large; make the template smaller"
        );
    }
}
