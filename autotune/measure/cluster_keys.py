"""A key lets its user into a cluster. It is needed because Dask runs any client's code."""

import os
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import dask
import distributed
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from autotune import paths
from autotune.errors import Error

# Machines' clocks differ, and nobody renews the key. The second date is X.509's "never".
_VALID_FROM, _VALID_UNTIL = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)


def key_file() -> Path:
    return paths.store().with_name("cluster.pem")


def is_configured_in_dask() -> bool:
    """Return whether Dask's own settings name a certificate authority, which replaces our key."""
    return bool(dask.config.get("distributed.comm.tls.ca-file", None))


def security() -> Any:
    """Return Dask's settings for TLS, under which both ends must show the same key."""
    if is_configured_in_dask():
        return distributed.Security(require_encryption=True)
    path = key_file()
    try:
        if not path.exists():
            _create(path)
    except OSError as error:
        raise Error(f"cannot make the cluster's key {path}: {error.strerror}") from None
    if path.stat().st_mode & 0o077:
        raise Error(f"other users can open the cluster's key; run chmod 600 {path}")
    roles = {f"tls_{role}_cert": str(path) for role in ("scheduler", "worker", "client")}
    settings = distributed.Security(require_encryption=True, tls_ca_file=str(path), **roles)
    try:
        settings.get_connection_args("client")
    except OSError as error:
        hint = "copy it again, or delete it and a new one is made"
        raise Error(f"{path} is not a cluster's key ({error}); {hint}") from None
    return settings


def hint() -> str:
    """Return advice on the most common reason why a TLS connection fails."""
    if is_configured_in_dask():
        return "check Dask's TLS settings"
    return f"if it runs elsewhere, copy its key to {key_file()}"


def _create(path: Path) -> None:
    """Create the key file, private from the start. If two processes race, only one succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(_new_key())
        draft.flush()
        with suppress(FileExistsError):
            os.link(draft.name, path)


def _new_key() -> bytes:
    """Return a private key and a certificate that it has signed itself, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "autotune cluster")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .sign(key, hashes.SHA256())
    )
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private: bytes = key.private_bytes(pem, form, serialization.NoEncryption())
    return private + certificate.public_bytes(pem)
