//! The registry of callers: the operator, and the API keys in the home.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use flashpan_host::lock;
use flashpan_host::store::cache;
use flashpan_host::store::home::Home;
use flashpan_host::store::keys::KeyFile;
use flashpan_host::store::operator_ids::OperatorIdFile;
use flashpan_types::policy::quote;
use flashpan_types::{OwnerId, RunRules};

use crate::error::RuntimeError;
use crate::principal::Principal;

/// `Principals` turns a key's hash, or the owner's id on a stored thing, into a [`Principal`].
#[derive(Debug)]
pub struct Principals {
    operator: Arc<Principal>,
    server_rules: Arc<RunRules>,
    /// Only a server reads the home's keys.
    files: Option<HomeFiles>,
    keys: Mutex<KeyTable>,
    /// These are the operator's earlier ids, as far as they have been asked for.
    former_operators: Mutex<HashMap<OwnerId, Arc<Principal>>>,
}

#[derive(Debug)]
struct HomeFiles {
    keys: KeyFile,
    operator_ids: OperatorIdFile,
}

#[derive(Debug, Default)]
struct KeyTable {
    by_id: HashMap<OwnerId, Arc<Principal>>,
    last_read: LastRead,
}

#[derive(Debug, Default, PartialEq, Eq)]
enum LastRead {
    #[default]
    Never,
    /// The table matches the file that has this identity, or the absence of a file.
    Succeeded {
        file_identity: Option<String>,
    },
    Failed,
}

impl Principals {
    /// Returns the registry of a command, whose only caller is the user who runs it.
    pub fn for_command_line(rules: RunRules) -> Arc<Principals> {
        let user = OwnerId::of_local_user(rustix::process::getuid().as_raw());
        Arc::new(Principals::new(user, rules, None))
    }

    /// Returns the registry of a server whose own key has the id `operator`, and records that id in the home.
    pub fn for_server(home: &Home, operator: OwnerId, rules: RunRules) -> Result<Arc<Principals>> {
        let files =
            HomeFiles { keys: KeyFile::of(home), operator_ids: OperatorIdFile::record(home, &operator)? };
        let principals = Principals::new(operator, rules, Some(files));
        principals.refresh()?;
        Ok(Arc::new(principals))
    }

    fn new(operator: OwnerId, rules: RunRules, files: Option<HomeFiles>) -> Principals {
        let server_rules = Arc::new(rules);
        Principals {
            operator: Arc::new(Principal::operator(operator, Arc::clone(&server_rules))),
            server_rules,
            files,
            keys: Mutex::default(),
            former_operators: Mutex::default(),
        }
    }

    /// Reads `keys.json` again if it has changed, which costs one `stat` if it has not.
    ///
    /// While this fails, no created key may be let in, because a revocation could have been missed.
    pub fn refresh(&self) -> Result<()> {
        let Some(files) = &self.files else { return Ok(()) };
        let current = LastRead::Succeeded { file_identity: cache::file_identity(&files.keys.0).ok() };
        let mut table = lock(&self.keys);
        if table.last_read == current {
            return Ok(());
        }
        let keys = files.keys.read().inspect_err(|error| {
            if table.last_read != LastRead::Failed {
                tracing::error!("{error:#}");
            }
            table.last_read = LastRead::Failed;
        })?;
        let mut by_id = HashMap::new();
        for key in keys {
            let principal = Principal::for_key(key, &self.server_rules);
            if let Err(error) = principal.rules()
                && !principal.is_revoked()
            {
                tracing::error!("{error}");
            }
            by_id.insert(principal.id().clone(), Arc::new(principal));
        }
        *table = KeyTable { by_id, last_read: current };
        Ok(())
    }

    /// Returns the operator.
    pub fn operator(&self) -> &Arc<Principal> {
        &self.operator
    }

    /// Returns the rules that bind the operator, and that every key's rules narrow.
    pub fn server_rules(&self) -> &Arc<RunRules> {
        &self.server_rules
    }

    /// Returns the created key, revoked or not, whose SHA-256 is `hash`.
    ///
    /// The comparison need not take constant time, because a hash tells nothing about its secret.
    pub fn key_with_hash(&self, hash: &str) -> Option<Arc<Principal>> {
        let found = lock(&self.keys).by_id.get(&OwnerId::of_key_hash(hash)).cloned();
        found.filter(|principal| principal.key().is_some_and(|key| key.sha256 == hash))
    }

    /// Returns the principal that `id` stands for. An id that is neither a key's nor the operator's is an error.
    pub fn resolve(&self, id: &OwnerId) -> Result<Arc<Principal>, RuntimeError> {
        if let Some(key) = lock(&self.keys).by_id.get(id) {
            return Ok(Arc::clone(key));
        }
        if id == self.operator.id() {
            return Ok(Arc::clone(&self.operator));
        }
        let mut former_operators = lock(&self.former_operators);
        if let Some(known) = former_operators.get(id) {
            return Ok(Arc::clone(known));
        }
        if !self.has_been_operator(id) {
            return Err(RuntimeError::KeyUnavailable(format!(
                "the owner {} is neither a key of this server's nor its operator; restore `keys.json`, or if that was \
                 the server's own key, start the server once with it",
                quote(id.as_str())
            )));
        }
        let former = Arc::new(Principal::operator(id.clone(), Arc::clone(&self.server_rules)));
        former_operators.insert(id.clone(), Arc::clone(&former));
        Ok(former)
    }

    /// The file is read each time, because another server on this home may have added its key.
    fn has_been_operator(&self, id: &OwnerId) -> bool {
        let is_recorded = |files: &HomeFiles| files.operator_ids.read().is_ok_and(|ids| ids.contains(id));
        id.is_local_user() || self.files.as_ref().is_some_and(is_recorded)
    }

    /// Says whether `id` is that of a created key, revoked or not.
    pub fn is_created_key(&self, id: &OwnerId) -> bool {
        lock(&self.keys).by_id.contains_key(id)
    }

    /// Says whether `viewer` may read a job or receipt that `owner` made.
    ///
    /// The operator also sees whatever belongs to no created key, so that nothing in the home is out of everyone's reach.
    pub fn may_see(&self, viewer: &Principal, owner: &OwnerId) -> bool {
        viewer.id() == owner || (viewer.is_operator() && !self.is_created_key(owner))
    }

    /// Says whether any key has been created and not revoked.
    pub fn has_live_keys(&self) -> bool {
        lock(&self.keys).by_id.values().any(|principal| !principal.is_revoked())
    }

    /// Returns the keys that have been revoked.
    pub fn revoked(&self) -> Vec<Arc<Principal>> {
        lock(&self.keys).by_id.values().filter(|principal| principal.is_revoked()).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use flashpan_host::store::keys::{self, ApiKey};

    use super::*;

    fn id_of(secret: &str) -> OwnerId {
        OwnerId::of_key_hash(&keys::hash(secret.as_bytes()))
    }

    fn start_server(home: &Home, own_key: &str) -> Arc<Principals> {
        Principals::for_server(home, id_of(own_key), RunRules::default()).unwrap()
    }

    fn create_key(home: &Home, secret: &str) {
        let key = ApiKey {
            name: secret.into(),
            sha256: keys::hash(secret.as_bytes()),
            created: String::new(),
            revoked: None,
            is_purged: false,
            is_for_metrics: false,
            quota: Default::default(),
            ceilings: Default::default(),
        };
        KeyFile::edit(home, |keys| {
            keys.push(key);
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn an_unknown_id_is_nobody() {
        let dir = tempfile::tempdir().unwrap();
        let principals = start_server(&Home::at(dir.path().into()).unwrap(), "own");
        assert!(principals.resolve(&id_of("own")).unwrap().is_operator());
        for unknown in [id_of("stranger"), "".into(), "uid:".into(), "operator".into()] {
            assert_eq!(principals.resolve(&unknown).unwrap_err().code(), "keys_unavailable");
        }
    }

    #[test]
    fn a_replaced_operator_key_still_owns_its_work() {
        let dir = tempfile::tempdir().unwrap();
        let home = Home::at(dir.path().into()).unwrap();
        start_server(&home, "old");
        let former = start_server(&home, "new").resolve(&id_of("old")).unwrap();
        assert!(former.is_operator());
        assert_eq!(*former.id(), id_of("old"));
    }

    #[test]
    fn a_key_whose_files_are_gone_does_not_become_the_operator() {
        let dir = tempfile::tempdir().unwrap();
        let home = Home::at(dir.path().into()).unwrap();
        create_key(&home, "acme");
        assert!(!start_server(&home, "own").resolve(&id_of("acme")).unwrap().is_operator());
        std::fs::remove_file(dir.path().join("keys.json")).unwrap();
        std::fs::remove_file(dir.path().join("key-ids")).unwrap();
        start_server(&home, "own").resolve(&id_of("acme")).unwrap_err();
    }
}
