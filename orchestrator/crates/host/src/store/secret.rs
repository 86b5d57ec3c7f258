//! The secrets of API keys.

use crate::random::random;

/// Returns a new API key: `e2b_` and 40 hex digits, since older E2B clients accept no other shape.
pub fn new_secret() -> String {
    format!("e2b_{}", hex::encode(random::<20>()))
}
