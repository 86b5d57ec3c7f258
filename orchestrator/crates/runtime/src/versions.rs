//! Which languages can be run, and in what version. The toolchains are asked, in a sandbox, once for each image.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use flashpan_backend::SandboxSpec;
use flashpan_backend::agent::Refused;
use flashpan_host::{last_lines, scaled_timeout};
use flashpan_protocol::Restrictions;
use flashpan_types::language::Language;
use flashpan_types::policy::{Command, Limits};
use regex::Regex;
use serde::Serialize;
use tokio::time::Instant;

use super::pending::Pending;
use super::pools::Key;
use super::step::Step;
use super::{Engine, Error, Input, Status, Tenant, Wait};

/// By language. One that is absent cannot be run.
type Answers = Arc<BTreeMap<String, Option<String>>>;

#[derive(Debug, Default)]
pub struct Versions(Mutex<HashMap<String, (Key, Pending<Answers>)>>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Readiness {
    Ready,
    /// Its image is being built or started
    Preparing,
    /// Its image is not there, or lacks the toolchain
    Missing,
}

impl Engine {
    pub async fn languages(self: &Arc<Self>) -> Vec<(&Language, Readiness, Option<String>)> {
        let all = || self.services.languages.all();
        let asked: BTreeMap<_, _> =
            all().map(|language| (&language.image, self.ask(&language.image))).collect();
        let (deadline, mut listed) = (Instant::now() + scaled_timeout(10), Vec::new());
        for language in all() {
            let (readiness, version) = match &asked[&language.image] {
                Ok(answers) => match answers.wait(deadline - Instant::now()).await {
                    Some(Ok(answers)) => answers
                        .get(&language.name)
                        .map_or((Readiness::Missing, None), |version| (Readiness::Ready, version.clone())),
                    Some(Err(_)) => (Readiness::Missing, None),
                    None => (Readiness::Preparing, None),
                },
                Err(Error::ImagePreparing { .. }) => (Readiness::Preparing, None),
                Err(_) => (Readiness::Missing, None),
            };
            listed.push((&**language, readiness, version));
        }
        listed
    }

    fn ask(self: &Arc<Self>, image: &str) -> Result<Pending<Answers>, Error> {
        let key = self.pools.key(self.tier, image, false)?;
        let mut asked = self.versions.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_good =
            |(known, answers): &&(Key, Pending<_>)| *known == key && !matches!(answers.peek(), Some(Err(_)));
        if let Some((_, answers)) = asked.get(image).filter(is_good) {
            return Ok(answers.clone());
        }
        // It holds no part of the engine that holds it.
        let (pools, admission, asked_for) = (Arc::clone(&self.pools), self.admission.clone(), key.clone());
        let languages: Vec<_> =
            self.services.languages.all().filter(|language| language.image == image).cloned().collect();
        let answers = Pending::start(async move {
            let pool = loop {
                match pools.get(&asked_for).await {
                    Err(Error::ImagePreparing { .. }) => {}
                    pool => break pool?,
                }
            };
            let tenant = Tenant::default();
            let _place = loop {
                match admission.enqueue(&tenant.id) {
                    Ok(place) => break place,
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            };
            let slot = admission.admit(&tenant, 0, Wait::InPlace).await?;
            let sandbox = pool.take(SandboxSpec::default(), Arc::new(slot)).await?;
            let limits = Limits {
                timeout: scaled_timeout(10),
                cpu_time: scaled_timeout(10),
                output_bytes: 64 << 10,
                ..Limits::default()
            };
            let mut answers = BTreeMap::new();
            for language in languages {
                let Some(argv) = language.version.clone() else {
                    answers.insert(language.name.clone(), None);
                    continue;
                };
                let (step, mut said) =
                    (Step { sandbox: &sandbox, limits: &limits, writes: Vec::new() }, Vec::new());
                let command = Command { argv, ..Command::default() };
                match step
                    .run(command, Restrictions::default(), Input::NONE, &mut |_, bytes| said.extend(bytes))
                    .await
                {
                    Ok(ended) if ended.status == Status::Ok => {
                        drop(answers.insert(language.name.clone(), number(&said)))
                    }
                    // A busy host proves nothing, and is asked again.
                    Ok(ended) if ended.status == Status::Timeout => {
                        anyhow::bail!("{} did not answer", language.name)
                    }
                    Err(error) if !error.is::<Refused>() => return Err(error),
                    _ => {}
                }
            }
            Ok(Arc::new(answers))
        });
        asked.insert(image.into(), (key, answers.clone()));
        Ok(answers)
    }
}

fn number(said: &[u8]) -> Option<String> {
    static NUMBER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[0-9]+(\.[0-9]+)+").expect("the pattern is fixed"));
    let text = last_lines(said, usize::MAX);
    NUMBER.find(&text).map(|found| found.as_str()).or(text.lines().next()).map(String::from)
}
