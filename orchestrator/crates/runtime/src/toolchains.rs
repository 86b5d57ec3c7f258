//! Finds which languages can be run, and in what version, by asking the toolchains in a sandbox once for each image.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex};

use anyhow::{Result, bail};
use flashpan_backend::agent::AgentError;
use flashpan_backend::{CommandRequest, SandboxSpec, Stdin, TenantId};
use flashpan_host::{last_lines, lock, scaled_timeout};
use flashpan_types::language::Language;
use flashpan_types::policy::Limits;
use flashpan_types::{RunRules, Status};
use regex::Regex;
use serde::Serialize;
use tokio::time::Instant;

use crate::admission::Wait;
use crate::error::RuntimeError;
use crate::principal::Principal;
use crate::scheduler::Scheduler;
use crate::shared_task::SharedTask;
use crate::tiers::BackendKey;

/// This maps the name of each language that an image can run to its version, if the language reports one.
type VersionsByLanguage = Arc<BTreeMap<String, Option<String>>>;

/// `Toolchains` remembers what the toolchains of each image have answered.
#[derive(Debug)]
pub struct Toolchains {
    scheduler: Arc<Scheduler>,
    rules: Arc<RunRules>,
    probes_by_image: Mutex<HashMap<String, Probe>>,
}

#[derive(Debug)]
struct Probe {
    /// The answers hold only while the image's name still resolves to this pool.
    pool_key: BackendKey,
    versions: SharedTask<VersionsByLanguage>,
}

/// A `Toolchain` says whether one language can be run now.
#[derive(Debug)]
pub struct Toolchain<'a> {
    pub language: &'a Language,
    pub readiness: Readiness,
    pub version: Option<String>,
}

/// Whether a language can be run now.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Readiness {
    Ready,
    /// Its image is being built or started
    Preparing,
    /// Its image is not there, or lacks the toolchain
    Missing,
}

impl Toolchains {
    /// Returns a `Toolchains` that has asked nothing yet. It lists the languages in `rules`.
    pub fn new(scheduler: Arc<Scheduler>, rules: Arc<RunRules>) -> Toolchains {
        Toolchains { scheduler, rules, probes_by_image: Mutex::default() }
    }

    /// Lists every language, waiting up to ten seconds for images that have not answered yet.
    pub async fn list(&self) -> Vec<Toolchain<'_>> {
        let probes: BTreeMap<_, _> =
            self.languages().map(|language| (&language.image, self.probe(&language.image))).collect();
        let deadline = Instant::now() + scaled_timeout(10);
        let mut toolchains = Vec::new();
        for language in self.languages() {
            let mut version = None;
            let readiness = match &probes[&language.image] {
                Ok(probe) => match probe.wait(deadline - Instant::now()).await {
                    Some(Ok(versions)) if versions.contains_key(&language.name) => {
                        version.clone_from(&versions[&language.name]);
                        Readiness::Ready
                    }
                    Some(_) => Readiness::Missing,
                    None => Readiness::Preparing,
                },
                Err(RuntimeError::ImagePreparing { .. }) => Readiness::Preparing,
                Err(_) => Readiness::Missing,
            };
            toolchains.push(Toolchain { language, readiness, version });
        }
        toolchains
    }

    fn languages(&self) -> impl Iterator<Item = &Arc<Language>> {
        self.rules.languages.all()
    }

    /// Returns the image's answers, and starts asking for them if they are missing, failed or out of date.
    fn probe(&self, image: &str) -> Result<SharedTask<VersionsByLanguage>, RuntimeError> {
        let pool_key =
            self.scheduler.pools.key_if_built(TenantId::Operator, self.scheduler.default_tier(), image)?;
        let mut probes = lock(&self.probes_by_image);
        if let Some(known) = probes.get(image)
            && known.pool_key == pool_key
            && !matches!(known.versions.peek(), Some(Err(_)))
        {
            return Ok(known.versions.clone());
        }
        let languages = self.languages().filter(|language| language.image == image).cloned().collect();
        // Probes queue under an id of their own, so that they do not wait behind the operator's other work.
        let operator = Arc::new(Principal::operator("toolchains".into(), Arc::clone(&self.rules)));
        let versions = SharedTask::start(ask_versions(
            Arc::clone(&self.scheduler),
            operator,
            pool_key.clone(),
            languages,
        ));
        probes.insert(image.into(), Probe { pool_key, versions: versions.clone() });
        Ok(versions)
    }
}

/// Runs each language's version command in one sandbox of the image.
async fn ask_versions(
    scheduler: Arc<Scheduler>,
    operator: Arc<Principal>,
    pool_key: BackendKey,
    languages: Vec<Arc<Language>>,
) -> Result<VersionsByLanguage> {
    let pool = loop {
        match scheduler.pools.get(&pool_key).await {
            Err(RuntimeError::ImagePreparing { .. }) => {}
            pool => break pool?,
        }
    };
    // There is at most one probe for each image, so probes need no place in the bounded queue.
    let slot = scheduler.admission.admit(&operator, 0, Wait::Unbounded).await?;
    let sandbox = pool.take(SandboxSpec::default(), Arc::new(slot)).await?;
    let limits = Limits {
        timeout: scaled_timeout(10),
        cpu_time: scaled_timeout(10),
        output_bytes: 64 << 10,
        ..Limits::default()
    };
    let mut versions = BTreeMap::new();
    for language in languages {
        let Some(argv) = language.version.clone() else {
            versions.insert(language.name.clone(), None);
            continue;
        };
        let mut output = Vec::new();
        let request = CommandRequest::unrestricted(argv, &limits);
        match sandbox.run_command(request, Stdin::EMPTY, &mut |_, bytes| output.extend(bytes)).await {
            Ok(result) if result.status == Status::Ok => {
                versions.insert(language.name.clone(), version_number(&output));
            }
            // A timeout may only mean that the host is busy, so the probe fails and is repeated.
            Ok(result) if result.status == Status::Timeout => bail!("{} did not answer", language.name),
            Err(error) if !error.is::<AgentError>() => return Err(error),
            _ => {}
        }
    }
    Ok(Arc::new(versions))
}

/// Returns the first dotted number in a version command's output, or else its first line.
fn version_number(output: &[u8]) -> Option<String> {
    static NUMBER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[0-9]+(\.[0-9]+)+").expect("the pattern is fixed"));
    let text = last_lines(output, usize::MAX);
    NUMBER.find(&text).map(|found| found.as_str()).or(text.lines().next()).map(String::from)
}
