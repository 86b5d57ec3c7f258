//! Terminates a program's TLS, for the few hosts that have a secret.
//!
//! The authority's key is made in memory and never leaves this process. Only sandboxes trust it.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use flashpan_host::shortage::FlatError;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::metered::MeteredStream;

const DAY: Duration = Duration::from_secs(24 * 3600);

/// A `TlsInterceptor` is the proxy's certificate authority and its TLS client. Its keys are made at first use, since
/// most servers never need them.
#[derive(Debug, Default)]
pub struct TlsInterceptor {
    /// Servers are verified against these roots as well as the system's.
    extra_roots: Vec<CertificateDer<'static>>,
    keys: OnceLock<Result<TlsKeys, FlatError>>,
}

#[derive(Debug)]
struct TlsKeys {
    authority: CertifiedIssuer<'static, KeyPair>,
    /// Every host's certificate has this key.
    leaf: KeyPair,
    client: Arc<ClientConfig>,
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

impl TlsInterceptor {
    /// Creates an interceptor that trusts `extra_roots` as well as the system's roots.
    pub fn new(extra_roots: Vec<CertificateDer<'static>>) -> TlsInterceptor {
        TlsInterceptor { extra_roots, keys: OnceLock::new() }
    }

    /// Returns the certificate that a sandbox must trust, in PEM.
    pub fn authority_pem(&self) -> Result<String> {
        Ok(self.keys()?.authority.pem())
    }

    fn keys(&self) -> Result<&TlsKeys> {
        let made = self.keys.get_or_init(|| self.make_keys().map_err(|error| FlatError::new(&error)));
        made.as_ref().map_err(FlatError::clone).context("making the proxy's certificate")
    }

    fn make_keys(&self) -> Result<TlsKeys> {
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "Flashpan proxy");
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];

        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.add_parsable_certificates(self.extra_roots.iter().cloned());
        let client = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(TlsKeys {
            authority: CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?,
            leaf: KeyPair::generate()?,
            client: Arc::new(client),
        })
    }

    /// Accepts the sandbox's TLS handshake, with a new certificate for `host`.
    pub(super) async fn accept(
        &self,
        host: &str,
        client: MeteredStream,
    ) -> Result<server::TlsStream<MeteredStream>> {
        let keys = self.keys()?;
        let mut leaf = CertificateParams::new([host.to_owned()])?;
        leaf.distinguished_name.push(DnType::CommonName, "Flashpan proxy, for one host");
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        leaf.not_before = (SystemTime::now() - DAY).into();
        leaf.not_after = (SystemTime::now() + DAY).into();
        let chain = vec![leaf.signed_by(&keys.leaf, &keys.authority)?.into()];
        let key = PrivatePkcs8KeyDer::from(keys.leaf.serialize_der());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key.into())?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(TlsAcceptor::from(Arc::new(config)).accept(client).await?)
    }

    /// Starts TLS with the server, which must prove that it is `host`, whatever the program would have accepted.
    pub(super) async fn connect(
        &self,
        host: &str,
        server: TcpStream,
    ) -> Result<client::TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(TlsConnector::from(Arc::clone(&self.keys()?.client)).connect(name, server).await?)
    }
}
