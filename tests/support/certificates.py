"""An authority, and a certificate from it for the loopback address and any others."""

import trustme


def issue(folder, *addresses):
    """The files, by the names of Ray's variables."""
    authority = trustme.CA()
    own = authority.issue_cert("127.0.0.1", "localhost", *addresses)
    parts = {
        "RAY_TLS_CA_CERT": authority.cert_pem,
        "RAY_TLS_SERVER_CERT": own.cert_chain_pems[0],
        "RAY_TLS_SERVER_KEY": own.private_key_pem,
    }
    folder.mkdir(exist_ok=True)
    for name, part in parts.items():
        part.write_to_path(folder / name)
    return {name: str(folder / name) for name in parts}


def use_ray_tls(monkeypatch, folder):
    for name, value in (issue(folder) | {"RAY_USE_TLS": "1"}).items():
        monkeypatch.setenv(name, value)
