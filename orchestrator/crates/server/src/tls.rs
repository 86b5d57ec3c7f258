//! The server's certificate. It is read again when its files change, so renewing it needs no restart.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use flashpan_host::store::cache::identity;
use flashpan_host::{lock, read_text};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

#[derive(Debug)]
struct Certificate {
    /// The chain's and the key's.
    files: [PathBuf; 2],
    /// With the files' identities when they were last tried.
    current: Mutex<([Option<String>; 2], Arc<CertifiedKey>)>,
}

fn identities(files: &[PathBuf; 2]) -> [Option<String>; 2] {
    files.each_ref().map(|file| identity(file).ok())
}

fn load([chain_file, key_file]: &[PathBuf; 2]) -> Result<Arc<CertifiedKey>> {
    let read = |file: &PathBuf| read_text(file, 1).with_context(|| format!("reading {}", file.display()));
    let (chain, key) = (read(chain_file)?, read(key_file)?);
    let chain: Vec<_> =
        CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<_, _>>().unwrap_or_default();
    ensure!(!chain.is_empty(), "{} must hold certificates in PEM, the server's first", chain_file.display());
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok();
    let key = key.with_context(|| {
        format!("{} must hold a private key in PEM, with no password", key_file.display())
    })?;
    let pair = CertifiedKey::from_der(chain, key, &default_provider());
    pair.map(Arc::new)
        .with_context(|| format!("{} is not the key of {}", key_file.display(), chain_file.display()))
}

pub fn acceptor(files: [PathBuf; 2]) -> Result<TlsAcceptor> {
    let current = Mutex::new((identities(&files), load(&files)?));
    let mut config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(Certificate { files, current }));
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (now, (tried, pair)) = (identities(&self.files), &mut *lock(&self.current));
        if std::mem::replace(tried, now) != *tried {
            match load(&self.files) {
                Ok(renewed) => *pair = renewed,
                // The two files do not change in the same instant.
                Err(error) => tracing::warn!("keeping the certificate that was loaded before: {error:#}"),
            }
        }
        Some(Arc::clone(pair))
    }
}
