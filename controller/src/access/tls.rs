//! The controller's certificate: from its own CA, or from files that are read again when they change.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use remuda_common::transport::tls::{self, TlsError};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use serde::{Deserialize, Serialize};

/// Files are looked at no more often than this, however many connect.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub struct TlsOptions {
    /// A certificate chain and its key. Without them the controller uses its own CA.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// When set, every connection must show a certificate from one of these CAs, as well as a token.
    pub client_ca: Option<PathBuf>,
    /// Names for the certificate from the controller's own CA, besides `localhost`.
    pub names: Vec<String>,
}

/// The controller's own CA. It lives in the store, so that a standby serves under the same one.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Authority {
    /// DER, in base64.
    certificate: String,
    key_pem: String,
}

fn authority_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "Remuda controller CA");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

impl Authority {
    pub(crate) fn generate() -> Result<Self, rcgen::Error> {
        let key = KeyPair::generate()?;
        Ok(Self {
            certificate: BASE64.encode(authority_parameters().self_signed(&key)?.der()),
            key_pem: key.serialize_pem(),
        })
    }

    fn der(&self) -> CertificateDer<'static> {
        BASE64.decode(&self.certificate).unwrap_or_default().into()
    }

    pub(crate) fn fingerprint(&self) -> String {
        tls::fingerprint(&self.der())
    }

    pub(crate) fn pem(&self) -> String {
        let lines: Vec<_> = self.certificate.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
    }

    fn issue(&self, names: &[String]) -> Result<Identity, rcgen::Error> {
        let loopback = ["localhost", "127.0.0.1", "::1"].map(str::to_owned);
        let mut parameters = CertificateParams::new([&loopback, names].concat())?;
        parameters.distinguished_name.push(DnType::CommonName, "Remuda controller");
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let leaf = parameters
            .signed_by(&key, &Issuer::new(authority_parameters(), KeyPair::from_pem(&self.key_pem)?))?;
        Ok((vec![leaf.der().clone(), self.der()], PrivateKeyDer::Pkcs8(key.serialize_der().into())))
    }
}

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

pub(crate) struct Certificates {
    options: TlsOptions,
    authority: Option<Authority>,
    loaded: Mutex<Loaded>,
}

struct Loaded {
    config: Arc<ServerConfig>,
    modified: Vec<Option<SystemTime>>,
    checked: Instant,
}

impl Certificates {
    /// `authority` is needed when the options name no identity.
    pub(crate) fn new(options: TlsOptions, authority: Option<Authority>) -> Result<Self, TlsError> {
        let loaded = Loaded {
            modified: modified(&options),
            config: configure(&options, authority.as_ref())?,
            checked: Instant::now(),
        };
        Ok(Self { options, authority, loaded: Mutex::new(loaded) })
    }

    pub(crate) fn authority(&self) -> Option<&Authority> {
        self.authority.as_ref()
    }

    /// Files that do not load, perhaps because only one of a pair is new yet, leave the old ones in use.
    pub(crate) fn current(&self) -> Arc<ServerConfig> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if loaded.checked.elapsed() >= RELOAD_INTERVAL {
            loaded.checked = Instant::now();
            let modified = modified(&self.options);
            if modified != loaded.modified {
                match configure(&self.options, self.authority.as_ref()) {
                    Ok(config) => {
                        loaded.config = config;
                        loaded.modified = modified;
                    }
                    Err(error) => tracing::warn!("keeping the old certificate: {error}"),
                }
            }
        }
        loaded.config.clone()
    }
}

fn modified(options: &TlsOptions) -> Vec<Option<SystemTime>> {
    let files =
        options.identity.iter().flat_map(|(certificate, key)| [certificate, key]).chain(&options.client_ca);
    files.map(|file| fs::metadata(file).and_then(|file| file.modified()).ok()).collect()
}

fn configure(options: &TlsOptions, authority: Option<&Authority>) -> Result<Arc<ServerConfig>, TlsError> {
    let source =
        options.identity.as_ref().map_or("the controller's own CA".as_ref(), |(_, key)| key.as_path());
    let (chain, key) = match (&options.identity, authority) {
        (Some((certificate, key)), _) => (tls::read_certificates(certificate)?, tls::read_key(key)?),
        (None, Some(authority)) => {
            authority.issue(&options.names).map_err(|cause| TlsError::new(source, cause))?
        }
        (None, None) => return Err(TlsError::new(source, "there is none")),
    };
    let clients = match &options.client_ca {
        Some(path) => {
            WebPkiClientVerifier::builder_with_provider(tls::roots(Some(path))?.into(), tls::provider())
                .build()
                .map_err(|cause| TlsError::new(path, cause))?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let mut config = ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_client_cert_verifier(clients).with_single_cert(chain, key))
        .map_err(|cause| TlsError::new(source, cause))?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config))
}
