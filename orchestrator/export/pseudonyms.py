"""Stable pseudonyms for identifiers and paths."""

import hmac


class Pseudonyms:
    """Keyed by a store's secret: a plain hash of a patient id is reversible by brute force."""

    def __init__(self, secret: str) -> None:
        self._key = secret.encode()

    def derive_id(self, kind: str, value: str) -> str:
        """Return a pseudonym such as "patient-5c1f0e9a7b3d2c48", or "" if `value` is empty."""
        message = f"{kind}\0{value}".encode(errors="surrogateescape")
        return value and f"{kind}-{hmac.digest(self._key, message, 'sha256')[:8].hex()}"
