"""A throwaway certificate authority."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def write_certificates(folder):
    """Returns the paths of an authority, and of a certificate that it signed and its key."""
    folder.mkdir(exist_ok=True)
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now = datetime.datetime.now(datetime.UTC)

    def sign(name, public_key, *extensions):
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=test authority"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=public_key,
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(hours=1),
            not_valid_after=now + datetime.timedelta(hours=1),
        )
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
        for extension in *extensions, signer, x509.SubjectKeyIdentifier.from_public_key(public_key):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    signs_only = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    names = x509.DNSName("twinserve"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    files = {
        "ca.pem": sign(
            "test authority", authority_key.public_key(), x509.BasicConstraints(True, 0), signs_only
        ),
        "cert.pem": sign("twinserve", key.public_key(), x509.SubjectAlternativeName(names)),
        "key.pem": key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        ),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in files]
