"""Diagnosis of TLS failures, for the broker and for DICOM peers."""

import ssl

# OpenSSL's X509_V_ERR_* codes (x509_vfy.h), which `ssl` does not export.
_NOT_YET_VALID, _EXPIRED = 9, 10
_UNKNOWN_ISSUER = (2, 18, 19, 20, 21)
_NAME_MISMATCH = (62, 64)
# Violations of RFC 5280. `ssl.create_default_context` rejects them through VERIFY_X509_STRICT.
_NONCONFORMING = range(78, 95)

_PEER_REJECTS_CERTIFICATE = (
    "SSLV3_ALERT_BAD_CERTIFICATE",
    "SSLV3_ALERT_CERTIFICATE_EXPIRED",
    "SSLV3_ALERT_CERTIFICATE_REVOKED",
    "SSLV3_ALERT_CERTIFICATE_UNKNOWN",
    "SSLV3_ALERT_UNSUPPORTED_CERTIFICATE",
    "TLSV1_ALERT_UNKNOWN_CA",
)


def describe_tls_error(error: BaseException, *, ca_option: str, cert_option: str) -> str | None:
    """Return the defect and its remedy, as a clause in which "it" is the peer.

    None if `error` is not a TLS failure. `ca_option` and `cert_option` name the settings that hold
    the trusted authority and our own certificate.
    """
    # A connection that is merely closed says nothing about TLS.
    is_disconnect = isinstance(
        error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError
    )
    if is_disconnect or not isinstance(error, ssl.SSLError):
        return None
    if isinstance(error, ssl.SSLCertVerificationError):
        defect = f"{error.reason}: {error.verify_message.rstrip('.')}"
        remedy = _get_remedy(error.verify_code, ca_option)
        return f"its TLS certificate is not accepted ({defect}); {remedy}"
    match error.reason:
        case "PEER_DID_NOT_RETURN_A_CERTIFICATE":
            return f"it presents no TLS certificate; give it one from the authority in {ca_option}"
        case "TLSV13_ALERT_CERTIFICATE_REQUIRED":
            return f"it requires a TLS certificate from us; give one with {cert_option}"
        case reason if reason in _PEER_REJECTS_CERTIFICATE:
            return (
                f"it rejects our TLS certificate ({reason}); check that the one in {cert_option} "
                "is valid, names this host, and comes from an authority that the peer trusts"
            )
    return (
        f"TLS fails ({error.reason or 'invalid PEM file'}); check that both ends use TLS 1.2 or "
        f"later on this port, and the files in {ca_option} and {cert_option}"
    )


def _get_remedy(verify_code: int, ca_option: str) -> str:
    if verify_code in (_NOT_YET_VALID, _EXPIRED):
        return "renew it or its authority's certificate, or correct this machine's clock"
    if verify_code in _UNKNOWN_ISSUER:
        return f"give the certificate of the authority that signed it with {ca_option}"
    if verify_code in _NAME_MISMATCH:
        return "connect by a name in its subjectAltName, or reissue it with this name"
    if verify_code in _NONCONFORMING:
        return (
            "reissue it, or its authority's certificate, with the extensions that RFC 5280 "
            "requires. An authority needs keyUsage=critical,keyCertSign and "
            "basicConstraints=critical,CA:TRUE"
        )
    return "reissue it without that defect"
