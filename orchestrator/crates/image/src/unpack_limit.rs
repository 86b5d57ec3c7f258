//! The limit on how much an image may unpack to, which stops decompression bombs.

const MAX_BYTES: u64 = 32 << 30;
/// A layer may unpack to this many times its size. Real layers unpack to a few times theirs.
const MAX_RATIO: u64 = 200;
/// Small layers vary more, so any image may exceed the ratio by this much.
const DEFAULT_SLACK: u64 = 256 << 20;

/// An `UnpackLimit` says how many more bytes an image may unpack to.
#[derive(Debug, Clone, Copy)]
pub struct UnpackLimit {
    bytes_left: u64,
    /// The layers may exceed the ratio by this much, all together.
    slack: u64,
}

impl UnpackLimit {
    /// This allows any size, for an image that was accepted before.
    pub const UNLIMITED: UnpackLimit = UnpackLimit { bytes_left: u64::MAX, slack: u64::MAX };

    /// Returns the default limit, or the user's `max_mib` in place of both the total and the slack.
    pub fn new(max_mib: Option<u32>) -> UnpackLimit {
        let max_bytes = max_mib.map(|mib| u64::from(mib) << 20);
        UnpackLimit { bytes_left: max_bytes.unwrap_or(MAX_BYTES), slack: max_bytes.unwrap_or(DEFAULT_SLACK) }
    }

    /// Returns how many bytes are left in all.
    pub fn total(self) -> u64 {
        self.bytes_left
    }

    /// Returns how many bytes a layer or archive of this compressed size may unpack to.
    pub fn for_compressed(self, bytes: u64) -> u64 {
        self.bytes_left.min(bytes.saturating_mul(MAX_RATIO).saturating_add(self.slack))
    }

    /// Counts a layer that has been unpacked.
    pub(crate) fn spend(&mut self, compressed: u64, unpacked: u64) {
        self.bytes_left = self.bytes_left.saturating_sub(unpacked);
        self.slack = self.slack.saturating_sub(unpacked.saturating_sub(compressed.saturating_mul(MAX_RATIO)));
    }

    /// Returns the error for content that unpacks to more than `limit` bytes.
    pub fn exceeded(limit: u64) -> anyhow::Error {
        UnpackLimitExceeded { limit }.into()
    }
}

/// An `UnpackLimitExceeded` is the error for content that unpacks to more than its limit.
#[derive(Debug, thiserror::Error)]
#[error("{}, as a decompression bomb would; if it is none, pass --max-size-mib", self.problem())]
pub struct UnpackLimitExceeded {
    limit: u64,
}

impl UnpackLimitExceeded {
    /// Returns the message without its advice, for a caller who has no command line.
    pub fn problem(&self) -> String {
        format!("it unpacks to more than the {} MiB allowed for it", self.limit >> 20)
    }
}
