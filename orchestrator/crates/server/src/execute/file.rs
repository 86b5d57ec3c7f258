//! A file in a request or a result, as JSON.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flashpan_types::policy::{FileFlag, InvalidRequest, flags, quote};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::body::JsonAnswer;

// A `File` is a path below /workspace, with its content.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub path: String,
    pub content: String,
    /// `utf8` by default
    pub encoding: Option<Encoding>,
    /// In a result, present if the file is or holds a program. In a request, ignored
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub flags: Vec<FileFlag>,
}

// An `Encoding` says how a file's bytes are written as a JSON string.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[serde(alias = "utf-8")]
    Utf8,
    Base64,
}

impl File {
    /// Returns a collected file: as text if it is UTF-8, and otherwise in base64.
    pub(super) fn encode(path: String, bytes: Vec<u8>) -> File {
        let flags = flags::of_file(&path, &bytes);
        let (content, encoding) = match String::from_utf8(bytes) {
            Ok(text) => (text, Encoding::Utf8),
            Err(error) => (STANDARD.encode(error.as_bytes()), Encoding::Base64),
        };
        File { path, content, encoding: Some(encoding), flags }
    }

    /// Does as [`File::encode`], but leaves long content to `answer`.
    pub(super) fn encode_in(answer: &mut JsonAnswer, path: String, bytes: Vec<u8>) -> File {
        let flags = flags::of_file(&path, &bytes);
        let (content, encoding) = match str::from_utf8(&bytes) {
            Ok(_) => (answer.text(bytes), Encoding::Utf8),
            Err(_) => (answer.base64(bytes.into()), Encoding::Base64),
        };
        File { path, content, encoding: Some(encoding), flags }
    }

    /// Returns the file's path and its bytes.
    pub fn decode(self) -> Result<(String, Vec<u8>), InvalidRequest> {
        let File { path, content, encoding, .. } = self;
        let mut bytes = content.into_bytes();
        if let Some(Encoding::Base64) = encoding {
            // The `base64` command wraps its lines.
            bytes.retain(|byte| !byte.is_ascii_whitespace());
            bytes = STANDARD.decode(bytes).map_err(|error| {
                InvalidRequest::new(
                    "invalid_field",
                    format!("the content of {} is not standard, padded base64: {error}", quote(&path)),
                )
            })?;
        }
        Ok((path, bytes))
    }
}
