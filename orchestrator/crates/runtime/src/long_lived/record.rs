//! All that the host knows of a long-lived sandbox. It is stored as it is here, so a new field needs a default.

use std::collections::BTreeMap;

use flashpan_host::{random, since_epoch};
use flashpan_protocol::Restrictions;
use flashpan_types::OwnerId;
use flashpan_types::policy::{RunSpec, Tier};
use serde::{Deserialize, Serialize};

use super::Plan;
use super::interpreter::Context;
use crate::shares::Shares;

/// Times are milliseconds from the epoch.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    /// The id of the key that made it.
    pub owner: OwnerId,
    pub template: String,
    pub plan: Plan,
    pub metadata: BTreeMap<String, String>,
    pub lifecycle: Lifecycle,
    /// For commands and files; for the interpreter and ports; and for ports alone, in a host name.
    pub access_token: String,
    pub traffic_token: String,
    pub host_token: String,
    /// Whether its ports are open to all, or need a header. If neither, the host name is enough.
    pub is_public: Option<bool>,
    pub masked_host: Option<String>,
    pub request_key: Option<String>,
    pub started_at: u64,
    pub end_at: u64,
    pub paused_at: Option<u64>,
    pub facts: Facts,
    pub contexts: Vec<Context>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Lifecycle {
    /// At its timeout, with or without its memory.
    pub pause: Option<bool>,
    pub auto_resume: bool,
    /// Seconds for which it is kept once paused.
    pub retention: Option<u32>,
}

/// What it got when it last started.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Facts {
    pub cpus: f64,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub enforced: Vec<String>,
    #[serde(default)]
    pub restrictions: Option<Restrictions>,
    /// False once it has started on its files alone, or can only do so.
    pub memory_kept: bool,
}

pub fn now() -> u64 {
    since_epoch().as_millis().try_into().unwrap_or(u64::MAX)
}

impl Facts {
    pub(super) fn restrictions_of(job: &RunSpec) -> Restrictions {
        Shares::default().restrictions(job, Tier::Container)
    }

    /// Its processes keep what they were given, so they may go on only if it would be given that again.
    pub(super) fn are_within(&self, job: &RunSpec) -> bool {
        self.cpus <= job.limits.cpus
            && job.limits.memory_mib.is_none_or(|most| self.memory_mib <= most)
            && self.restrictions.as_ref().is_none_or(|own| *own == Facts::restrictions_of(job))
    }
}

impl Record {
    pub fn new(owner: OwnerId, template: String, plan: Plan) -> Record {
        let [access_token, traffic_token, host_token] = [(); 3].map(|()| hex::encode(random::<16>()));
        Record {
            id: flashpan_audit::new_id(),
            owner,
            template,
            plan,
            metadata: BTreeMap::new(),
            lifecycle: Lifecycle::default(),
            access_token,
            traffic_token,
            host_token,
            is_public: None,
            masked_host: None,
            request_key: None,
            started_at: now(),
            end_at: now(),
            paused_at: None,
            facts: Facts::default(),
            contexts: Vec::new(),
        }
    }

    /// The same but for its name and its tokens.
    pub(super) fn fork(&self) -> Record {
        let Record {
            owner,
            template,
            plan,
            metadata,
            lifecycle,
            is_public,
            masked_host,
            facts,
            contexts,
            ..
        } = self.clone();
        Record {
            metadata,
            lifecycle,
            is_public,
            masked_host,
            facts,
            contexts,
            ..Record::new(owner, template, plan)
        }
    }

    pub fn expires_at(&self) -> Option<u64> {
        Some(self.paused_at? + u64::from(self.lifecycle.retention?) * 1000)
    }
}

impl std::fmt::Debug for Record {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Record").field("id", &self.id).finish_non_exhaustive()
    }
}
