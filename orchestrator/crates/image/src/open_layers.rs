//! Keeps the layers of an image that is in use, even once the image has lost its name and the store has removed them.
//!
//! A container that pauses stores its image's layers with its files, and its template may have been rebuilt by then. Open
//! files keep the layers whichever process removes them, and give the space back when the last sandbox ends.

use std::fs::File;
use std::io::{self, Seek};
use std::sync::Mutex;

use anyhow::Result;
use flashpan_host::lock;

use crate::store::{ImageContents, ImageStore, Layer};

/// `OpenLayers` are an image's contents, with an open file for each layer.
#[derive(Debug)]
pub struct OpenLayers {
    contents: ImageContents,
    files: Mutex<Vec<File>>,
}

impl OpenLayers {
    /// Opens every layer of `contents`.
    pub fn open(store: &ImageStore, contents: ImageContents) -> Result<OpenLayers> {
        let files =
            contents.layers.iter().map(|layer| store.open(&layer.blob.digest)).collect::<Result<_>>()?;
        Ok(OpenLayers { contents, files: Mutex::new(files) })
    }

    /// Puts back each layer that the store lacks, and returns the contents. The caller holds a `StoreGuard`. This blocks.
    pub fn restore(&self, store: &ImageStore) -> Result<ImageContents> {
        for (Layer { blob, .. }, file) in self.contents.layers.iter().zip(lock(&self.files).iter_mut()) {
            if !store.has(blob) {
                let mut staged = store.stage()?;
                file.rewind()?;
                io::copy(file, staged.as_file_mut())?;
                store.commit_blob(staged, &blob.media_type, Some(&blob.digest))?;
            }
        }
        Ok(self.contents.clone())
    }
}
