//! The task that owns a build: its turn, its deadline, its record and its clearing up.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use flashpan_audit::Log;
use flashpan_host::progress;
use flashpan_host::store::remove_tree;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::Templates;
use super::job::Job;
use super::journal::Level;
use super::plan::{Base, Plan};

/// For all of a build, from when it has its turn.
const MAX_TIME: Duration = Duration::from_secs(3600);

/// The shared code's cures that name a flag of the command line, and what a key can do instead.
const CURES: [(&str, &str); 2] = [
    (", as a decompression bomb would; if it is none, pass --max-size-mib", "; make the template smaller"),
    ("--max-size-mib raises the limit", "make the template smaller"),
];

/// Dropped unwritten, as when the server stops, it is recorded as cancelled.
struct Record {
    log: Log,
    fields: Option<Value>,
}

impl Record {
    fn write(&mut self, status: &str, digest: Option<String>) -> Result<()> {
        let Some(mut fields) = self.fields.take() else { return Ok(()) };
        fields["outcome"] = json!({"status": status, "digest": digest});
        self.log.append("build", fields)
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if let Err(error) = self.write("cancelled", None) {
            tracing::error!("{error:#}");
        }
    }
}

impl Templates {
    pub(super) async fn work(self: Arc<Self>, job: Arc<Job>, plan: Plan) {
        let (Base::Image(base, _) | Base::Template(base)) = &plan.base;
        let mut fields = job.describe();
        (fields["tier"], fields["base"], fields["steps"]) =
            (json!(self.tier), json!(base), json!(plan.steps.len()));
        let mut record = Record { log: self.log.clone(), fields: Some(fields) };
        let dir = self.tiers.scratch_dir().join(format!("build-{}", job.record));

        let listener = Arc::clone(&job);
        let building = progress::diverted(
            Arc::new(move |text| listener.state().journal.say(Level::Info, text)),
            async {
                let _turn = self.turns.acquire(&*self.principals.resolve(&job.owner)?).await;
                let owner = self.principals.resolve(&job.owner)?;
                let terms = &owner.rules()?.constraints;
                let (limits, network) = super::terms::for_build(terms, job.size)?;
                let is_same = limits == job.limits && json!(network) == json!(job.network);
                anyhow::ensure!(
                    is_same,
                    "the key's ceilings have changed since this build was opened; build it again"
                );
                self.resources.disk.in_both(0)?;
                let _hold = block_in_place(|| self.tiers.images.store.hold())?;
                let late =
                    |_| anyhow!("the build took more than an hour; build a part as a template of its own");
                let (image, _tree) =
                    tokio::time::timeout(MAX_TIME, self.follow(&job, &plan, &dir)).await.map_err(late)??;
                // No image gets a name unrecorded.
                self.log.check()?;
                let named = block_in_place(|| self.shelf(&job.owner).add(&job.names, &image, &job.id));
                if named.is_err() {
                    self.shelf(&job.owner).abandon(&image.digest)?;
                }
                anyhow::Ok(named.map(|()| image.digest)?)
            },
        );
        let built = tokio::select! {
            biased;
            () = job.cancelled.notified() => None,
            built = building => Some(built),
        };

        let recorded = match &built {
            Some(Ok(digest)) => record.write("ready", Some(digest.to_string())),
            Some(Err(_)) => record.write("error", None),
            None => record.write("cancelled", None),
        };
        drop(plan);
        let cleared = block_in_place(|| remove_tree(&dir).and(self.tidy(&job.owner)));
        if let Err(error) = recorded.and(cleared) {
            tracing::error!("after a template's build: {error:#}");
        }
        let reworded =
            |error| CURES.iter().fold(format!("{error:#}"), |text, (flag, cure)| text.replace(flag, cure));
        job.end(match built {
            Some(built) => built.err().map(reworded),
            None => Some("the build was cancelled, because its template was built again or deleted".into()),
        });
    }
}
