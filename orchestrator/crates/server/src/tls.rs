//! The server's certificate. It is read again when its files change, so renewing it needs no restart.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use flashpan_host::store::cache::file_identity;
use flashpan_host::{lock, read_text};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

#[derive(Debug)]
struct ReloadingCertificate {
    files: CertificateFiles,
    current: Mutex<LoadedCertificate>,
}

#[derive(Debug)]
struct CertificateFiles {
    chain: PathBuf,
    key: PathBuf,
}

#[derive(Debug)]
struct LoadedCertificate {
    /// These are the files' identities when loading was last tried, whether or not it succeeded.
    tried_identities: [Option<String>; 2],
    certified_key: Arc<CertifiedKey>,
}

/// Returns an acceptor that serves the certificate chain in the first file, with the private key in the second.
pub fn acceptor([chain, key]: [PathBuf; 2]) -> Result<TlsAcceptor> {
    let files = CertificateFiles { chain, key };
    let current =
        Mutex::new(LoadedCertificate { tried_identities: files.identities(), certified_key: files.load()? });
    let mut config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(ReloadingCertificate { files, current }));
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

impl CertificateFiles {
    fn identities(&self) -> [Option<String>; 2] {
        [file_identity(&self.chain).ok(), file_identity(&self.key).ok()]
    }

    fn load(&self) -> Result<Arc<CertifiedKey>> {
        let read = |file: &Path| read_text(file, 1).with_context(|| format!("reading {}", file.display()));
        let chain_pem = read(&self.chain)?;
        let key_pem = read(&self.key)?;
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain_pem.as_bytes())
            .collect::<Result<_, _>>()
            .unwrap_or_default();
        ensure!(
            !chain.is_empty(),
            "{} must hold certificates in PEM, the server's first",
            self.chain.display()
        );
        let key = PrivateKeyDer::from_pem_slice(key_pem.as_bytes()).ok().with_context(|| {
            format!("{} must hold a private key in PEM, with no password", self.key.display())
        })?;
        let certified_key = CertifiedKey::from_der(chain, key, &default_provider())
            .with_context(|| format!("{} is not the key of {}", self.key.display(), self.chain.display()))?;
        Ok(Arc::new(certified_key))
    }
}

impl ResolvesServerCert for ReloadingCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let identities = self.files.identities();
        let mut current = lock(&self.current);
        if current.tried_identities != identities {
            current.tried_identities = identities;
            match self.files.load() {
                Ok(renewed) => current.certified_key = renewed,
                // The two files do not change in the same instant.
                Err(error) => tracing::warn!("keeping the certificate that was loaded before: {error:#}"),
            }
        }
        Some(Arc::clone(&current.certified_key))
    }
}
