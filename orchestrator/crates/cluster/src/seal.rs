//! What nodes say to each other is encrypted and authenticated with their secret, and bound to its subject.
//!
//! So a NATS account that others can reach gives away no key or program, and can plant none.

use std::sync::Arc;

use anyhow::{Context, Result};
use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use axum::body::Bytes;
use flashpan_host::random;
use serde::Serialize;
use serde::de::DeserializeOwned;

#[derive(Debug, Clone)]
pub struct Seal(Arc<LessSafeKey>);

/// It was not sealed with this secret for this subject.
#[derive(Debug, thiserror::Error)]
#[error("a message on {0} was not sealed with this cluster's secret")]
pub struct Forged(String);

impl Seal {
    pub fn new(secret: &[u8]) -> Seal {
        let source = Salt::new(HKDF_SHA256, b"flashpan cluster 1").extract(secret);
        // Unlike plain GCM, it stays safe for billions of random nonces.
        let key = source.expand(&[], &AES_256_GCM_SIV).expect("one key is not too long");
        Seal(Arc::new(LessSafeKey::new(UnboundKey::from(key))))
    }

    pub fn close(&self, subject: &str, mut bytes: Vec<u8>) -> Bytes {
        let nonce = random::<NONCE_LEN>();
        self.0
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(subject), &mut bytes)
            .expect("no message nears 64 GiB");
        bytes.extend(nonce);
        bytes.into()
    }

    pub fn open(&self, subject: &str, sealed: &[u8]) -> Result<Vec<u8>, Forged> {
        let open = || {
            let (bytes, nonce) = sealed.split_last_chunk::<NONCE_LEN>()?;
            let (mut bytes, nonce) = (bytes.to_vec(), Nonce::assume_unique_for_key(*nonce));
            let length = self.0.open_in_place(nonce, Aad::from(subject), &mut bytes).ok()?.len();
            bytes.truncate(length);
            Some(bytes)
        };
        open().ok_or_else(|| Forged(flashpan_types::policy::quote(subject)))
    }

    pub fn write(&self, subject: &str, value: &impl Serialize) -> Bytes {
        self.close(subject, serde_json::to_vec(value).expect("its keys are all strings"))
    }

    pub fn read<T: DeserializeOwned>(&self, subject: &str, sealed: &[u8]) -> Result<T> {
        serde_json::from_slice(&self.open(subject, sealed)?).with_context(|| format!("reading {subject}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_only_whole_with_its_secret_and_on_its_subject() {
        let (seal, text) = (Seal::new(b"one"), b"a secret program");
        let sealed = seal.close("a", text.into());
        assert_eq!(seal.open("a", &sealed).unwrap(), text);
        assert_eq!(memchr::memmem::find(&sealed, text), None);
        seal.open("b", &sealed).unwrap_err();
        Seal::new(b"two").open("a", &sealed).unwrap_err();
        for at in 0..sealed.len() {
            let mut changed = sealed.to_vec();
            changed[at] ^= 1;
            seal.open("a", &changed).unwrap_err();
            seal.open("a", &sealed[..at]).unwrap_err();
        }
    }
}
