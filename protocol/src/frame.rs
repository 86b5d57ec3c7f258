//! This module encodes and decodes frames.
//!
//! A frame is its payload's length (u32), its channel (u32), its kind (u8), then the payload. Integers are
//! little-endian.

use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER_BYTES: usize = 9;

// These are the kinds of frame.
const MESSAGE: u8 = 0;
const DATA: u8 = 1;
const STDERR: u8 = 2;
const CREDIT: u8 = 3;
const END: u8 = 4;
const CLOSE: u8 = 5;

/// A `Stream` says which of a channel's byte streams some data belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// The data is standard input or output, or a file's content.
    Main,
    Stderr,
}

/// A `Frame` is one unit on a channel. `M` is [`crate::Request`] from the host, and [`crate::Reply`] from the agent.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Frame<M> {
    /// Carries a message as JSON.
    Message(M),
    /// Carries a piece of one of the channel's byte streams.
    Data(Stream, Vec<u8>),
    /// The receiver has consumed this much of the window, so the sender may use it again.
    Credit(u32),
    /// The sender has no more data.
    End,
    /// The host wants nothing more from the channel.
    Close,
}

/// A `FrameError` says why a byte stream could not be decoded.
#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("a frame of {size} bytes exceeds the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("a frame of kind {0} is unknown or has the wrong size")]
    Malformed(u8),
    #[error("a message is not valid: {0}")]
    Message(#[from] serde_json::Error),
}

/// Returns how much credit a frame takes from the window. The fixed part bounds a flood of empty frames.
pub const fn window_cost(payload_bytes: usize) -> usize {
    payload_bytes + 64
}

impl<M: Serialize> Frame<M> {
    /// Appends the frame to `out` and returns the length of its payload.
    pub fn encode(&self, channel: u32, out: &mut Vec<u8>) -> usize {
        let message;
        let credit;
        let (kind, payload): (u8, &[u8]) = match self {
            Frame::Message(value) => {
                message = serde_json::to_vec(value).expect("messages hold only plain data");
                (MESSAGE, &message)
            }
            Frame::Data(Stream::Main, bytes) => (DATA, bytes),
            Frame::Data(Stream::Stderr, bytes) => (STDERR, bytes),
            Frame::Credit(amount) => {
                credit = amount.to_le_bytes();
                (CREDIT, &credit)
            }
            Frame::End => (END, &[]),
            Frame::Close => (CLOSE, &[]),
        };
        let length = u32::try_from(payload.len()).expect("senders keep frames far below 4 GiB");
        out.extend_from_slice(&length.to_le_bytes());
        out.extend_from_slice(&channel.to_le_bytes());
        out.push(kind);
        out.extend_from_slice(payload);
        payload.len()
    }
}

/// A `FrameDecoder` cuts a byte stream into frames. It refuses an oversized frame by its header alone.
#[derive(Debug)]
pub struct FrameDecoder {
    buffer: Vec<u8>,
    /// The bytes before this offset in `buffer` have been decoded.
    start: usize,
    limit: usize,
}

impl FrameDecoder {
    /// Creates a decoder that accepts payloads of up to `limit` bytes.
    pub fn new(limit: usize) -> Self {
        FrameDecoder { buffer: Vec::new(), start: 0, limit }
    }

    /// Adds bytes that were read from the stream.
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..self.start);
        self.start = 0;
        self.buffer.extend_from_slice(bytes);
    }

    /// Returns the next frame's channel, the frame and the length of its payload, or `None` until more bytes arrive.
    pub fn pop<M: DeserializeOwned>(&mut self) -> Result<Option<(u32, Frame<M>, usize)>, FrameError> {
        let Some((header, rest)) = self.buffer[self.start..].split_first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let [l0, l1, l2, l3, c0, c1, c2, c3, kind] = *header;
        let size = u32::from_le_bytes([l0, l1, l2, l3]) as usize;
        if size > self.limit {
            return Err(FrameError::TooLarge { size, limit: self.limit });
        }
        let Some(payload) = rest.get(..size) else { return Ok(None) };
        let frame = match (kind, payload) {
            (MESSAGE, _) => Frame::Message(serde_json::from_slice(payload)?),
            (DATA, _) => Frame::Data(Stream::Main, payload.to_vec()),
            (STDERR, _) => Frame::Data(Stream::Stderr, payload.to_vec()),
            (CREDIT, &[a, b, c, d]) => Frame::Credit(u32::from_le_bytes([a, b, c, d])),
            (END, []) => Frame::End,
            (CLOSE, []) => Frame::Close,
            _ => return Err(FrameError::Malformed(kind)),
        };
        self.start += HEADER_BYTES + size;
        Ok(Some((u32::from_le_bytes([c0, c1, c2, c3]), frame, size)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn any_frame() -> impl Strategy<Value = Frame<String>> {
        prop_oneof![
            any::<String>().prop_map(Frame::Message),
            vec(any::<u8>(), 0..200).prop_map(|bytes| Frame::Data(Stream::Main, bytes)),
            vec(any::<u8>(), 0..200).prop_map(|bytes| Frame::Data(Stream::Stderr, bytes)),
            any::<u32>().prop_map(Frame::Credit),
            Just(Frame::End),
            Just(Frame::Close),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn frames_survive_any_split(sent in vec((any::<u32>(), any_frame()), 0..12), step in 1..64usize) {
            let mut wire = Vec::new();
            for (channel, frame) in &sent {
                frame.encode(*channel, &mut wire);
            }
            let mut decoder = FrameDecoder::new(1024);
            let mut received = Vec::new();
            for piece in wire.chunks(step) {
                decoder.push(piece);
                while let Some((channel, frame, _)) = decoder.pop().unwrap() {
                    received.push((channel, frame));
                }
            }
            prop_assert_eq!(received, sent);
        }
    }

    fn decode(bytes: &[u8]) -> FrameError {
        let mut decoder = FrameDecoder::new(16);
        decoder.push(bytes);
        decoder.pop::<String>().unwrap_err()
    }

    #[test]
    fn an_oversized_frame_is_refused_before_its_payload_arrives() {
        assert!(matches!(decode(&[17, 0, 0, 0, 1, 0, 0, 0, DATA]), FrameError::TooLarge { size: 17, .. }));
    }

    #[test]
    fn an_unknown_kind_is_refused() {
        assert!(matches!(decode(&[0, 0, 0, 0, 1, 0, 0, 0, 99]), FrameError::Malformed(99)));
    }

    #[test]
    fn a_short_credit_is_refused() {
        assert!(matches!(decode(&[1, 0, 0, 0, 1, 0, 0, 0, CREDIT, 7]), FrameError::Malformed(CREDIT)));
    }
}
