import pytest
from cryptography import x509

from lungserve_deploy.errors import ServeError
from lungserve_deploy.stack import secrets
from lungserve_deploy.stack.proxy import ProxyConfig
from support.commands import run_lungserve
from support.proxy import create_self_signed_certificate

NAMES = ("token", "login", "grafana", "database", "certificate")


def read_all_secrets(directory):
    return [secrets.read_secret_value(directory, name) for name in NAMES]


def test_secrets_are_created_once_and_printed_only_on_request(tmp_path):
    output = run_lungserve("stack", "secrets", "--folder", tmp_path, expect=0).stdout
    first = read_all_secrets(tmp_path)
    assert len({value[-48:] for value in first}) == len(NAMES)
    assert not any(value in output for value in first)
    assert "PRIVATE" not in first[-1]
    assert (tmp_path / "tls" / "server.pem").stat().st_mode & 0o077 == 0
    secrets.ensure_secrets(tmp_path, [])
    assert read_all_secrets(tmp_path) == first


def test_stack_without_subcommand_is_a_usage_error():
    assert "secrets, plans or serve" in run_lungserve("stack", expect=2).stderr


def test_renewed_certificate_keeps_earlier_hosts(tmp_path):
    secrets.ensure_secrets(tmp_path, ["GPU-node"])
    secrets.ensure_secrets(tmp_path, ["192.0.2.7"])
    text = secrets.read_secret_value(tmp_path, "certificate")
    extensions = x509.load_pem_x509_certificate(text.encode()).extensions
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {str(name.value) for name in names} == {
        "gpu-node",
        "192.0.2.7",
        "localhost",
        "127.0.0.1",
    }
    secrets.ensure_secrets(tmp_path, ["gpu-node"])
    assert secrets.read_secret_value(tmp_path, "certificate") == text
    with pytest.raises(ServeError, match="bare host name"):
        secrets.ensure_secrets(tmp_path, ["https://gpu-node"])


def test_imported_certificate_is_checked_and_kept(tmp_path):
    (chain, key), (_, other_key) = (
        [file.read_text() for file in create_self_signed_certificate(tmp_path, name)]
        for name in ("ours", "other")
    )
    command = ("stack", "secrets", "--folder", tmp_path, "--import-certificate")
    run_lungserve(*command, input=key + chain, expect=0)
    for text, message in ((chain, "unencrypted key"), (chain + other_key, "does not belong")):
        with pytest.raises(ServeError, match=message):
            secrets.install_certificate(tmp_path, text.encode())
    secrets.ensure_secrets(tmp_path, ["gpu-node"])
    assert secrets.read_secret_value(tmp_path, "certificate") == chain


@pytest.mark.parametrize("token", ["", "short", 'sixteen-letters-") { }', "sixteen-letters-$host"])
def test_proxy_rejects_short_or_unquotable_token(token):
    with pytest.raises(ServeError, match="LUNGSERVE_TOKEN"):
        ProxyConfig(
            host="127.0.0.1", port=0, tls_port=0, status_port=0, certificate=None, token=token
        )
