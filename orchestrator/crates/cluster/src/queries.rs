//! Defines the short queries that one node sends to another by NATS request and reply.

use flashpan_types::OwnerId;
use flashpan_types::policy::Tier;
use serde::{Deserialize, Serialize};

/// `NodeRequirements` say what a node must have to take a run or a job's samples.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeRequirements {
    /// The work belongs to this owner.
    pub owner: OwnerId,
    /// This is true if the owner is an API key and false for the operator. A node that disagrees refuses the work.
    #[serde(rename = "is_created")]
    pub is_api_key: bool,
    pub tier: Tier,
    pub images: Vec<String>,
}

/// A `NodeQuery` is a request to one node. The reply is what the variant describes, or null for "no".
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum NodeQuery {
    /// Asks for the id of the node's process, which shows that the node is up and whether it has restarted.
    #[serde(rename = "IsThere")]
    Ping,
    /// Asks how busy the node is, if it meets the requirements.
    #[serde(rename = "Room")]
    Capacity(NodeRequirements),
    /// Asks for the id of the owner's sandbox, snapshot or build that has `name`, or whose `Idempotency-Key` was
    /// `request_key`.
    #[serde(rename = "Has")]
    FindResource { owner: OwnerId, name: Option<String>, request_key: Option<String> },
    /// Asks for the owner of the node's sandbox that would accept this HTTP request.
    #[serde(rename = "Admits")]
    AuthorizeRequest { method: String, uri: String, headers: Vec<(String, String)> },
}
