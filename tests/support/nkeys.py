"""NATS's keys, and the tokens that they sign."""

import base64
import binascii
import json
import subprocess

KINDS = {"operator": 14 << 3, "account": 0, "user": 20 << 3}
SEED = 18 << 3
UNLIMITED = {"subs": -1, "data": -1, "payload": -1}


def checked(data):
    """Encodes a key as NATS does: in base32, with a checksum."""
    return base64.b32encode(data + binascii.crc_hqx(data, 0).to_bytes(2, "little")).decode().rstrip("=")


def url_safe(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class NKey:
    """An Ed25519 key of a NATS operator, account or user. Its private half is written to `path`."""

    def __init__(self, kind, path):
        self.kind = kind
        self.path = path
        prefix = KINDS[kind]
        private = subprocess.check_output(["openssl", "genpkey", "-algorithm", "ed25519", "-outform", "DER"])
        public = subprocess.check_output(["openssl", "pkey", "-pubout", "-outform", "DER"], input=private)
        path.write_bytes(private)
        self.public = checked(bytes([prefix]) + public[-32:])
        self.seed = checked(bytes([SEED | prefix >> 5, prefix << 3 & 255]) + private[-32:])

    def vouch_for(self, subject, **nats):
        """Returns a JWT for another key, signed by this one."""
        claims = {"iss": self.public, "sub": subject.public, "iat": 1, "name": subject.path.name}
        claims["nats"] = {"type": subject.kind, "version": 2, **nats}
        parts = {"typ": "JWT", "alg": "ed25519-nkey"}, claims
        text = self.path.with_suffix(".claims")
        text.write_text(".".join(url_safe(json.dumps(part).encode()) for part in parts))
        sign = ["openssl", "pkeyutl", "-sign", "-rawin", "-inkey", self.path, "-in", text]
        return f"{text.read_text()}.{url_safe(subprocess.check_output(sign))}"

    def credentials_for(self, user):
        """Returns the text of a `.creds` file for a user of this account."""
        blocks = {"NATS USER JWT": self.vouch_for(user, **UNLIMITED), "USER NKEY SEED": user.seed}
        return "".join(
            f"-----BEGIN {name}-----\n{text}\n------END {name}------\n\n" for name, text in blocks.items()
        )
