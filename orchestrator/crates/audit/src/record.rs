//! One signed record. What is signed is its canonical JSON, so it stays valid however it is laid out.

use std::fmt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const VERSION: u64 = 1;

/// SHA-256 in hex.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Keys in order, and no white space.
pub fn canonical(record: &mut Value) -> String {
    record.sort_all_objects();
    serde_json::to_string(record).expect("a value is plain data")
}

#[derive(Debug)]
pub struct Signer(Ed25519KeyPair);

#[derive(Debug, PartialEq, Eq)]
pub struct PublicKey(Vec<u8>);

impl Signer {
    pub fn new(seed: &[u8; 32]) -> Result<Signer> {
        Ed25519KeyPair::from_seed_unchecked(seed)
            .map(Signer)
            .map_err(|error| anyhow!("the signing key is unusable: {error}"))
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().into())
    }

    /// The record as one line, without its end.
    pub fn sign(&self, kind: &str, mut record: Value) -> String {
        record["version"] = json!(VERSION);
        record["kind"] = json!(kind);
        record["time"] = json!(humantime::format_rfc3339_millis(SystemTime::now()).to_string());
        record["signature"] = json!(hex::encode(self.0.sign(canonical(&mut record).as_bytes())));
        canonical(&mut record)
    }
}

impl PublicKey {
    pub fn parse(text: &str) -> Option<PublicKey> {
        hex::decode(text.trim_start_matches('\u{feff}').trim())
            .ok()
            .filter(|key| key.len() == 32)
            .map(PublicKey)
    }

    pub fn read(path: &Path) -> Result<PublicKey> {
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("reading the public key in {}", path.display()))?;
        PublicKey::parse(&text)
            .with_context(|| format!("{} holds no public key, which is 64 hex digits", path.display()))
    }

    pub fn verify(&self, record: &Value) -> Result<()> {
        let mut signed = record.clone();
        let Some(Value::String(signature)) =
            signed.as_object_mut().and_then(|fields| fields.remove("signature"))
        else {
            bail!("it has no signature");
        };
        ensure!(
            record["version"].as_u64().is_none_or(|version| version <= VERSION),
            "it is from a newer Flashpan, or claims to be"
        );
        // One spelling only, or a record could be altered and still verify.
        let signature =
            hex::decode(&signature).ok().filter(|bytes| hex::encode(bytes) == signature).unwrap_or_default();
        UnparsedPublicKey::new(&ED25519, &self.0)
            .verify(canonical(&mut signed).as_bytes(), &signature)
            .map_err(|_| anyhow!("its signature does not match this public key"))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&hex::encode(&self.0))
    }
}
