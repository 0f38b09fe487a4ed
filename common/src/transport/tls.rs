//! Whom a client trusts, and the PEM files that both sides read.

use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rustls::client::WantsClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme, WantsVerifier,
};

/// Parts a token's secret from the fingerprint of its controller's CA.
pub const PIN_SEPARATOR: char = '.';

#[derive(Clone, Debug, Default)]
pub struct ClientFiles {
    /// Trusted in place of the token's fingerprint or the system's roots.
    pub ca: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {problem}", path.display())]
pub struct TlsError {
    path: PathBuf,
    problem: String,
}

impl TlsError {
    pub fn new(path: &Path, problem: impl ToString) -> Self {
        Self { path: path.to_owned(), problem: problem.to_string() }
    }
}

/// The one cryptography provider, which builds without CMake or a system library.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, which docs/security.md says")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn client_builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default TLS versions")
}

/// The digest by which a token names the CA that its holder should trust.
pub fn fingerprint(certificate: &[u8]) -> String {
    URL_SAFE_NO_PAD.encode(ring::digest::digest(&ring::digest::SHA256, certificate))
}

/// The fingerprint at the end of a token that a controller with its own CA made.
pub fn pin_of(token: &str) -> Option<&str> {
    let (secret, pin) = token.rsplit_once(PIN_SEPARATOR)?;
    (secret.starts_with("remuda_") && pin.len() == fingerprint(&[]).len()).then_some(pin)
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    match read {
        Ok(certificates) if certificates.is_empty() => {
            Err(TlsError::new(path, "it holds no PEM certificate"))
        }
        read => read.map_err(|cause| TlsError::new(path, cause)),
    }
}

pub fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, TlsError> {
    PrivateKeyDer::from_pem_file(path).map_err(|cause| TlsError::new(path, cause))
}

/// The CAs in `file`, or the system's.
pub fn roots(file: Option<&Path>) -> Result<RootCertStore, TlsError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match file {
        Some(path) => read_certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    Ok(roots)
}

pub(super) fn client(pin: Option<&str>, files: &ClientFiles) -> Result<ClientConfig, TlsError> {
    let builder = match (pin, &files.ca) {
        (Some(pin), None) => {
            client_builder().dangerous().with_custom_certificate_verifier(Arc::new(PinnedCa {
                fingerprint: Some(pin.to_owned()),
                algorithms: provider().signature_verification_algorithms,
            }))
        }
        (_, ca) => client_builder().with_root_certificates(roots(ca.as_deref())?),
    };
    let mut config = match &files.identity {
        Some((certificate, key)) => builder
            .with_client_auth_cert(read_certificates(certificate)?, read_key(key)?)
            .map_err(|cause| TlsError::new(key, cause))?,
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}

/// Encrypts without proving who the server is, as PostgreSQL's `sslmode=require` means.
pub fn unverified_client() -> ClientConfig {
    unverified_builder().with_no_client_auth()
}

#[doc(hidden)]
pub fn unverified_builder() -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let verifier = PinnedCa { fingerprint: None, algorithms: provider().signature_verification_algorithms };
    client_builder().dangerous().with_custom_certificate_verifier(Arc::new(verifier))
}

/// Whether `error` comes of a server's certificate that waiting cannot make valid.
#[doc(hidden)]
pub fn is_untrusted(error: &(dyn Error + 'static)) -> bool {
    use rustls::CertificateError::{BadSignature, NotValidForName, NotValidForNameContext, UnknownIssuer};
    std::iter::successors(Some(error), |&error| error.source()).any(|cause| {
        let inner = cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        matches!(
            inner.and_then(|inner| inner.downcast_ref()),
            Some(rustls::Error::InvalidCertificate(
                UnknownIssuer | BadSignature | NotValidForName | NotValidForNameContext { .. }
            ))
        )
    })
}

/// Trusts the one CA that the token names, which the controller sends along with its certificate.
/// The host's name is not checked: that CA signs nothing but its own controllers.
#[derive(Debug)]
struct PinnedCa {
    /// The fingerprint of the CA to trust. Without one, any server is accepted.
    fingerprint: Option<String>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinnedCa {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(pin) = &self.fingerprint else { return Ok(ServerCertVerified::assertion()) };
        let ca = chain.iter().find(|certificate| fingerprint(certificate) == *pin);
        let ca =
            ca.ok_or_else(|| rustls::Error::General("the token was made by another controller".into()))?;
        let mut roots = RootCertStore::empty();
        roots.add(ca.clone())?;
        let leaf = ParsedCertificate::try_from(leaf)?;
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &leaf,
            &roots,
            &[],
            now,
            self.algorithms.all,
        )?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
