//! Keeps a secret from a program whose server echoes it.

use std::sync::Arc;

use anyhow::{Result, ensure};
use flashpan_types::policy::{Secret, secret};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::Response;
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::{self, HeaderValue};

/// Returns the response with each secret overwritten in its headers and body. A compressed response is refused.
pub fn mask_response(
    response: Response<Incoming>,
    secrets: &Arc<[Secret]>,
) -> Result<Response<UnsyncBoxBody<Bytes, hyper::Error>>> {
    let (mut head, body) = response.into_parts();
    let is_plain = |name, plain: &str| {
        head.headers.get_all(name).iter().all(|value| value.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
    };
    ensure!(
        is_plain(header::CONTENT_ENCODING, "identity") && is_plain(header::TRANSFER_ENCODING, "chunked"),
        "the answer is compressed though the proxy asked otherwise, so an echo of the secret could not be masked"
    );
    head.extensions.remove::<hyper::ext::ReasonPhrase>();
    for value in head.headers.values_mut() {
        let mut bytes = value.as_bytes().to_vec();
        secret::mask(secrets, &mut bytes);
        *value = HeaderValue::from_bytes(&bytes)?;
    }
    let masker = Masker { secrets: Arc::clone(secrets), held_back: Vec::new() };
    let frames = futures_util::stream::unfold(Some((body, masker)), async |state| {
        let (mut body, mut masker) = state?;
        // Trailers are dropped.
        Some(match body.frame().await {
            Some(Ok(frame)) => {
                (Ok(masker.push(frame.data_ref().map_or(&[], |data| data))), Some((body, masker)))
            }
            Some(Err(error)) => (Err(error), None),
            None => (Ok(masker.held_back), None),
        })
    });
    let frames = futures_util::StreamExt::map(frames, |bytes| bytes.map(|bytes| Frame::data(bytes.into())));
    Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
}

/// A `Masker` overwrites secrets in a body that arrives in pieces.
struct Masker {
    secrets: Arc<[Secret]>,
    /// These bytes could be the start of a secret whose end has yet to arrive.
    held_back: Vec<u8>,
}

impl Masker {
    /// Takes the next piece, and returns what can be passed on.
    ///
    /// How much is held back never depends on whether it looks like a secret's start, or the delay would spell the
    /// secret out. No secret spans lines, so complete lines pass at once and event streams flow.
    fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held_back.extend_from_slice(bytes);
        secret::mask(&self.secrets, &mut self.held_back);
        let longest = self.secrets.iter().map(|secret| secret.token().len()).max().unwrap_or(0);
        let complete_lines = memchr::memrchr(b'\n', &self.held_back).map_or(0, |end| end + 1);
        self.held_back.drain(..complete_lines.max(self.held_back.len().saturating_sub(longest))).collect()
    }
}

#[cfg(test)]
mod tests {
    use flashpan_types::policy::RequestedSecret;

    use super::*;

    fn secret(value: &str) -> Secret {
        let requested = RequestedSecret {
            host: "a.test".into(),
            header: "Authorization".into(),
            value: value.into(),
            plain_http: None,
        };
        Secret::new(&requested, "").unwrap()
    }

    #[test]
    fn a_secret_is_masked_wherever_the_stream_is_cut() {
        let text = b"one 0123456789 two\n0123456789";
        for step in 1..text.len() {
            let mut masker = Masker { secrets: [secret("0123456789")].into(), held_back: Vec::new() };
            let passed: Vec<u8> = text.chunks(step).flat_map(|piece| masker.push(piece)).collect();
            assert_eq!([passed, masker.held_back].concat(), b"one ********** two\n**********");
        }
    }
}
