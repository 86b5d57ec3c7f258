//! One signed record. What is signed is its canonical JSON, so it stays valid however it is laid out.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const VERSION: u64 = 1;

/// Returns the SHA-256 of `bytes`, in hex.
pub fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Sorts the record's keys, and returns its JSON with no white space.
pub fn canonical(record: &mut Value) -> String {
    record.sort_all_objects();
    serde_json::to_string(record).expect("a value is plain data")
}

/// A `Signer` holds the log's Ed25519 private key.
#[derive(Debug)]
pub struct Signer(Ed25519KeyPair);

/// A `PublicKey` is the Ed25519 key that verifies a log's records. It is displayed in hex.
#[derive(Debug, PartialEq, Eq)]
pub struct PublicKey(Vec<u8>);

impl Signer {
    /// Derives the key from its seed.
    pub fn new(seed: &[u8; 32]) -> Result<Signer> {
        Ed25519KeyPair::from_seed_unchecked(seed)
            .map(Signer)
            .map_err(|error| anyhow!("the signing key is unusable: {error}"))
    }

    /// Returns the key that verifies this signer's records.
    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().into())
    }

    /// Adds the version, kind and time to a record, and returns it with its signature as one line without a newline.
    pub fn sign(&self, kind: &str, record: &mut Value) -> String {
        record["version"] = json!(VERSION);
        record["kind"] = json!(kind);
        record["time"] = json!(humantime::format_rfc3339_millis(SystemTime::now()).to_string());
        let mut line = canonical(record);
        let signature = hex::encode(self.0.sign(line.as_bytes()));
        // The signature goes before the few members whose names sort after it, so the rest is not written twice.
        let members = record.as_object().into_iter().flatten();
        let later: BTreeMap<_, _> = members.filter(|(name, _)| name.as_str() > "signature").collect();
        let later_bytes = serde_json::to_vec(&later).expect("a value is plain data").len() - "{".len();
        line.insert_str(line.len() - later_bytes, &format!("\"signature\":\"{signature}\","));
        line
    }
}

impl PublicKey {
    /// Parses 64 hex digits, ignoring white space around them and a byte-order mark.
    pub fn parse(text: &str) -> Option<PublicKey> {
        hex::decode(text.trim_start_matches('\u{feff}').trim())
            .ok()
            .filter(|key| key.len() == 32)
            .map(PublicKey)
    }

    /// Reads the key from a file.
    pub fn read(path: &Path) -> Result<PublicKey> {
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("reading the public key in {}", path.display()))?;
        PublicKey::parse(&text)
            .with_context(|| format!("{} holds no public key, which is 64 hex digits", path.display()))
    }

    /// Fails unless the record is signed with this key.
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
        // Only lower-case hex is accepted, or a record could be altered and still verify.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signed_line_is_canonical_and_verifies() {
        let signer = Signer::new(&[7; 32]).unwrap();
        let mut record =
            json!({"a": {"time": ",\"time\":"}, "seq": 1, "status": "é\n", "zone": {"signature": 2}});
        let line = signer.sign("run", &mut record);
        let mut parsed: Value = serde_json::from_str(&line).unwrap();
        signer.public_key().verify(&parsed).unwrap();
        assert_eq!(line, canonical(&mut parsed));
    }
}
