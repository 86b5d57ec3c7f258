//! Encrypts and authenticates what nodes send and store with the cluster's secret, and binds it to its subject.
//!
//! Someone else who can reach the NATS account can therefore read no key or program, and can plant none.

use std::sync::Arc;

use anyhow::{Context, Result};
use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use axum::body::Bytes;
use flashpan_host::random;
use flashpan_types::policy::quote;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A `MessageCipher` holds the key that is derived from the cluster's secret.
#[derive(Debug, Clone)]
pub struct MessageCipher(Arc<LessSafeKey>);

/// A `DecryptError` means that a message was not encrypted with this secret for this subject, or was altered.
#[derive(Debug, thiserror::Error)]
#[error("a message on {subject} was not sealed with this cluster's secret")]
pub struct DecryptError {
    subject: String,
}

impl MessageCipher {
    /// Derives the key from `secret`.
    pub fn new(secret: &[u8]) -> MessageCipher {
        let key_material = Salt::new(HKDF_SHA256, b"flashpan cluster 1").extract(secret);
        // Unlike plain GCM, GCM-SIV stays safe for billions of random nonces.
        let key = key_material.expand(&[], &AES_256_GCM_SIV).expect("one key is not too long");
        MessageCipher(Arc::new(LessSafeKey::new(UnboundKey::from(key))))
    }

    /// Encrypts `bytes` with `subject` as associated data. Returns the ciphertext, its tag and its nonce, in that order.
    pub fn encrypt(&self, subject: &str, mut bytes: Vec<u8>) -> Bytes {
        let nonce = random::<NONCE_LEN>();
        self.0
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(subject), &mut bytes)
            .expect("no message nears 64 GiB");
        bytes.extend(nonce);
        bytes.into()
    }

    /// Authenticates and decrypts what [`MessageCipher::encrypt`] returned for the same `subject`.
    pub fn decrypt(&self, subject: &str, encrypted: &[u8]) -> Result<Vec<u8>, DecryptError> {
        let error = || DecryptError { subject: quote(subject) };
        let (ciphertext, nonce) = encrypted.split_last_chunk::<NONCE_LEN>().ok_or_else(error)?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let mut bytes = ciphertext.to_vec();
        let length = self.0.open_in_place(nonce, Aad::from(subject), &mut bytes).map_err(|_| error())?.len();
        bytes.truncate(length);
        Ok(bytes)
    }

    /// Encrypts the JSON of `value`.
    pub fn encrypt_json(&self, subject: &str, value: &impl Serialize) -> Bytes {
        self.encrypt(subject, serde_json::to_vec(value).expect("its keys are all strings"))
    }

    /// Decrypts a message and parses it as JSON.
    pub fn decrypt_json<T: DeserializeOwned>(&self, subject: &str, encrypted: &[u8]) -> Result<T> {
        serde_json::from_slice(&self.decrypt(subject, encrypted)?)
            .with_context(|| format!("reading {subject}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_decrypts_only_unaltered_with_its_secret_and_on_its_subject() {
        let cipher = MessageCipher::new(b"one");
        let text = b"a secret program";
        let encrypted = cipher.encrypt("a", text.into());
        assert_eq!(cipher.decrypt("a", &encrypted).unwrap(), text);
        assert_eq!(memchr::memmem::find(&encrypted, text), None);
        cipher.decrypt("b", &encrypted).unwrap_err();
        MessageCipher::new(b"two").decrypt("a", &encrypted).unwrap_err();
        for at in 0..encrypted.len() {
            let mut changed = encrypted.to_vec();
            changed[at] ^= 1;
            cipher.decrypt("a", &changed).unwrap_err();
            cipher.decrypt("a", &encrypted[..at]).unwrap_err();
        }
    }
}
