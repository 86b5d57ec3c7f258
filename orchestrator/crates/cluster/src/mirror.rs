//! Keeping a home's keys and named images the same as the cluster's, whichever side changes.
//!
//! The home's `cluster.json` has a digest of each as it was when both sides last agreed. That tells who changed it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use flashpan_host::store::cache;
use flashpan_host::store::home::Home;
use flashpan_host::store::keys::KeyFile;
use flashpan_host::store::room::Room;
use flashpan_image::Images;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Mutex;

use super::table::Entry;
use super::{BEAT, Cluster, Complaint};

const FILE: &str = "cluster.json";
const VERSION: u32 = 1;
const ROUNDS: Duration = Duration::from_millis(200);
/// Each try at an image may send gigabytes.
const MAX_RESPITE: Duration = Duration::from_secs(300);

pub(super) type Digests = BTreeMap<String, String>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Agreed {
    version: u32,
    pub keys: Digests,
    pub images: Digests,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    /// Over this revision.
    Push(u64),
    Pull,
    /// They are the same already.
    Note,
}

/// What a side looked like when it was last found to need nothing.
type Seen = Option<(Option<String>, (usize, u64))>;

#[derive(Debug)]
pub struct Mirror {
    pub(super) cluster: Arc<Cluster>,
    pub(super) home: Home,
    pub(super) images: Arc<Images>,
    pub(super) room: Room,
    pub(super) agreed: std::sync::Mutex<Agreed>,
    /// When the home last had all that the board had of keys.
    pub(super) keys_taken: std::sync::Mutex<Instant>,
    /// Apart, so that a large image holds up no revocation.
    turns: [Mutex<Seen>; 2],
}

pub(super) fn digest(value: &Value) -> String {
    flashpan_audit::digest(value.to_string())
}

/// Null stands for what is absent. If both sides have changed, the cluster's wins.
pub(super) fn plan(
    own: &BTreeMap<String, Value>,
    shared: &BTreeMap<String, Entry<Value>>,
    agreed: &Digests,
) -> Vec<(String, Step)> {
    let (names, absent) = (own.keys().chain(shared.keys()).collect::<BTreeSet<_>>(), digest(&Value::Null));
    let step = |name: &String| {
        let (ours, before) =
            (own.get(name).map_or(absent.clone(), digest), agreed.get(name).unwrap_or(&absent));
        match shared.get(name).map(|entry| (digest(&entry.value), entry.revision)) {
            None => Some(Step::Push(0)),
            Some((theirs, _)) if theirs == ours => (ours != *before).then_some(Step::Note),
            Some((theirs, revision)) if theirs == *before => Some(Step::Push(revision)),
            Some(_) => Some(Step::Pull),
        }
    };
    names.into_iter().filter_map(|name| Some((name.clone(), step(name)?))).collect()
}

impl Agreed {
    pub fn read(home: &Home) -> Result<Option<Agreed>> {
        let path = home.dir().join(FILE);
        let Some(text) = flashpan_host::store::home::read(&path)? else { return Ok(None) };
        let agreed: Agreed = serde_json::from_str(&text)
            .with_context(|| format!("{} is damaged; remove it", path.display()))?;
        ensure!(agreed.version <= VERSION, "{} is from a newer Flashpan; upgrade this one", path.display());
        Ok(Some(agreed))
    }
}

impl Mirror {
    /// It has the cluster's keys when it returns. Images follow.
    pub async fn start(
        cluster: Arc<Cluster>,
        home: Home,
        images: Arc<Images>,
        room: Room,
    ) -> Result<Arc<Mirror>> {
        let agreed = Agreed { version: VERSION, ..Agreed::read(&home)?.unwrap_or_default() }.into();
        let mirror = Arc::new(Mirror {
            cluster,
            home,
            images,
            room,
            agreed,
            keys_taken: Instant::now().into(),
            turns: Default::default(),
        });
        mirror.save()?;
        mirror.settle(false).await?;
        for of_images in [false, true] {
            let (mirror, mut complaint) = (Arc::clone(&mirror), Complaint::default());
            tokio::spawn(async move {
                let (mut changes, mut respite) = (mirror.cluster.board.changes(), BEAT);
                loop {
                    drop(tokio::time::timeout(ROUNDS, changes.changed()).await);
                    let what = if of_images { "sharing images" } else { "sharing keys" };
                    if complaint.about(what, mirror.settle(of_images).await).is_some() {
                        respite = BEAT;
                    } else {
                        tokio::time::sleep(respite).await;
                        respite = if of_images { MAX_RESPITE.min(2 * respite) } else { BEAT };
                    }
                }
            });
        }
        Ok(mirror)
    }

    /// Whether it has gone so long without the cluster's keys that it could have missed a revocation.
    pub fn is_cut_off(&self) -> bool {
        self.cluster.board.age().max(flashpan_host::lock(&self.keys_taken).elapsed()) > 4 * self.cluster.lost
    }

    /// For a home whose server runs alone again.
    pub fn forget(home: &Home) {
        // Nearly always there is none.
        let _ = std::fs::remove_file(home.dir().join(FILE));
    }

    pub(super) fn save(&self) -> Result<()> {
        let agreed = flashpan_host::lock(&self.agreed);
        let staged = tokio::task::block_in_place(|| self.home.stage(&serde_json::to_string(&*agreed)?))?;
        Ok(staged.persist(self.home.dir().join(FILE)).map(drop)?)
    }

    async fn settle(&self, of_images: bool) -> Result<()> {
        let mut seen = self.turns[usize::from(of_images)].lock().await;
        let (file, prefix) = if of_images {
            (self.images.store.index_path(), "image.")
        } else {
            (KeyFile::of(&self.home).0, "key.")
        };
        loop {
            let now = Some((cache::identity(&file).ok(), self.cluster.board.revisions(prefix)));
            if *seen == now {
                (!of_images).then(|| *flashpan_host::lock(&self.keys_taken) = Instant::now());
                return Ok(());
            }
            let shared = self.cluster.board.below(prefix);
            if of_images { self.settle_images(&shared).await } else { self.settle_keys(&shared).await }?;
            *seen = now;
        }
    }

    /// Returns whether, within the limit, this node has every image that the cluster had, and the cluster has its own.
    pub async fn has_images(self: &Arc<Self>, limit: Duration) -> bool {
        let mirror = Arc::clone(self);
        // A transfer goes on after the caller has stopped waiting.
        let settling = tokio::spawn(async move {
            mirror.cluster.board.catch_up().await?;
            mirror.settle(true).await
        });
        self.cluster.is_connected() && matches!(tokio::time::timeout(limit, settling).await, Ok(Ok(Ok(()))))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_side_that_changed_wins_and_else_the_cluster() {
        let step = |own: Option<u8>, shared: Option<Value>, agreed: Option<u8>| {
            let entry = |value| {
                ("a".into(), Entry { key: String::new(), revision: 7, stored: std::time::UNIX_EPOCH, value })
            };
            let own = own.map(|value| ("a".into(), json!(value))).into_iter().collect();
            let agreed = agreed.map(|value| ("a".into(), digest(&json!(value)))).into_iter().collect();
            plan(&own, &shared.map(entry).into_iter().collect(), &agreed).pop().map(|(_, step)| step)
        };
        assert_eq!(step(Some(1), Some(json!(1)), Some(1)), None);
        assert_eq!(step(Some(1), Some(json!(1)), None), Some(Step::Note));
        assert_eq!(step(Some(2), Some(json!(1)), Some(1)), Some(Step::Push(7)));
        assert_eq!(step(None, Some(json!(1)), Some(1)), Some(Step::Push(7)));
        assert_eq!(step(Some(1), None, Some(1)), Some(Step::Push(0)));
        assert_eq!(step(None, Some(json!(1)), None), Some(Step::Pull));
        assert_eq!(step(Some(1), Some(Value::Null), Some(1)), Some(Step::Pull));
        assert_eq!(step(Some(2), Some(json!(3)), Some(1)), Some(Step::Pull));
        assert_eq!(step(None, Some(Value::Null), None), None);
    }
}
