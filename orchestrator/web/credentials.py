"""Hashing and verification of passwords and API tokens."""

import hashlib
import hmac
import secrets
import threading
import unicodedata

from opticdisc.shared.errors import OpticDiscError

MIN_PASSWORD_LENGTH = 8
MAX_PASSWORD_LENGTH = 1024

# scrypt's N, r and p. A hash stores its own, so they can be raised later.
_SCRYPT_COST = (2**15, 8, 3)
_SCRYPT_MAX_MEMORY_BYTES = 2**28
# Each hash takes 32 MiB and a core, and anyone can request one.
_hash_semaphore = threading.BoundedSemaphore(2)


def hash_password(password: str) -> str:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise OpticDiscError(
            f"The password has {len(password)} characters. It needs {MIN_PASSWORD_LENGTH} to "
            f"{MAX_PASSWORD_LENGTH}."
        )
    salt = secrets.token_hex(16)
    key = _derive_key(password, salt, *_SCRYPT_COST)
    return "$".join(["scrypt", *map(str, _SCRYPT_COST), salt, key])


def verify_password(password: str, password_hash: str) -> bool:
    """An empty `password_hash` matches nothing, and takes as long as any other."""
    if not password_hash:
        _derive_key(password, "", *_SCRYPT_COST)
        return False
    _, n, r, p, salt, key = password_hash.split("$")
    return hmac.compare_digest(_derive_key(password, salt, int(n), int(r), int(p)), key)


def generate_api_token() -> str:
    return f"od_{secrets.token_urlsafe(32)}"


def hash_api_token(token: str) -> str:
    """A token has 256 random bits, so it needs no slow hash."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _derive_key(password: str, salt: str, n: int, r: int, p: int) -> str:
    # Keyboards differ in how they compose accents.
    encoded = unicodedata.normalize("NFKC", password).encode(errors="replace")
    with _hash_semaphore:
        return hashlib.scrypt(
            encoded, salt=salt.encode(), n=n, r=r, p=p, maxmem=_SCRYPT_MAX_MEMORY_BYTES, dklen=32
        ).hex()
