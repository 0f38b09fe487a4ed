//! Prompts, outputs and bundles: small ones travel inline, large ones are blobs named by digest.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

/// Its `Debug` shows only the size, so content cannot reach a log by accident.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub enum Content {
    Inline(Bytes),
    Blob(Blob),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    /// Lower-case hex.
    pub sha256: String,
    pub size: u64,
}

/// A git bundle, and the commit that it delivers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commits {
    pub tip: String,
    pub bundle: Content,
}

impl Content {
    pub fn size(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Blob(blob) => blob.size,
        }
    }

    /// Whether it is empty or all white space. A blob is too large to be taken for that.
    pub fn is_blank(&self) -> bool {
        matches!(self, Self::Inline(bytes) if bytes.trim_ascii().is_empty())
    }

    pub fn blob(&self) -> Option<&Blob> {
        match self {
            Self::Inline(_) => None,
            Self::Blob(blob) => Some(blob),
        }
    }
}

impl Default for Content {
    fn default() -> Self {
        Self::Inline(Bytes::new())
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        // A string built piece by piece has spare capacity, which would be kept as long as the run.
        Self::Inline(text.into_bytes().into_boxed_slice().into())
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.size())
    }
}

/// [`Content`] as JSON, where text stays readable.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stored {
    Text(String),
    Base64(String),
    Blob(Blob),
}

impl From<Content> for Stored {
    fn from(content: Content) -> Self {
        match content {
            Content::Blob(blob) => Self::Blob(blob),
            Content::Inline(bytes) => match str::from_utf8(&bytes) {
                Ok(text) => Self::Text(text.to_owned()),
                Err(_) => Self::Base64(BASE64.encode(&bytes)),
            },
        }
    }
}

impl TryFrom<Stored> for Content {
    type Error = base64::DecodeError;

    fn try_from(stored: Stored) -> Result<Self, Self::Error> {
        Ok(match stored {
            Stored::Text(text) => text.into(),
            Stored::Base64(text) => Self::Inline(BASE64.decode(text)?.into()),
            Stored::Blob(blob) => Self::Blob(blob),
        })
    }
}

/// Names a blob as its pieces go by.
pub struct Hasher {
    context: Context,
    size: u64,
}

impl Default for Hasher {
    fn default() -> Self {
        Self { context: Context::new(&SHA256), size: 0 }
    }
}

impl Hasher {
    pub fn update(&mut self, data: &[u8]) {
        self.context.update(data);
        self.size += data.len() as u64;
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn finish(self) -> Blob {
        Blob { sha256: hex::encode(self.context.finish()), size: self.size }
    }
}

/// Lower-case hex.
pub fn sha256(data: &[u8]) -> String {
    hex::encode(ring::digest::digest(&SHA256, data))
}

fn is_lower_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn is_sha256(text: &str) -> bool {
    text.len() == 64 && is_lower_hex(text)
}

/// Whether `text` is a full git object id, of either hash.
pub fn is_commit_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && is_lower_hex(text)
}
