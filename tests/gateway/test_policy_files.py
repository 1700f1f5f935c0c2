"""HAR files, secrets and authorities, as the client reads them."""

import json

import pytest

from stockade.cell.network.gateway import RunState
from stockade.errors import InputError
from stockade.gateway import authority
from stockade.inputs.har import MAX_HAR_BYTES, read_har
from stockade.inputs.policy_files import gather
from stockade.spec.home import Home
from stockade.spec.policy.egress import Egress
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.policy_files import PolicyFiles


def har(url="https://A.test/caf\u00e9?q=1#part", **response):
    response = {"status": 200, "content": {"text": "caf\u00e9"}} | response
    return {"request": {"method": "GET", "url": url}, "response": response}


def saved(tmp_path, *entries, encoding="utf-8"):
    text = json.dumps({"log": {"entries": entries}}, indent=1, ensure_ascii=False)
    (path := tmp_path / "site.har").write_text(text, encoding, newline="\r\n")
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_har_file_is_read_as_tools_save_it(tmp_path, encoding):
    headers = {":status": "200", "Content-Type": "text/html; charset=ISO-8859-1", "Set-Cookie": "a=1\nb=2"}
    good = har(headers=[{"name": name, "value": value} for name, value in headers.items()])
    unanswered = [har("data:,x"), har("wss://a.test/", status=101), har(status=0), har(status=-1), har(status=304)]
    [recording] = read_har(saved(tmp_path, *unanswered, good, encoding=encoding))
    assert (recording.url, recording.body) == ("https://a.test:443/caf%C3%A9?q=1", "caf\u00e9".encode())
    assert recording.headers == (
        ("Content-Type", "text/html; charset=utf-8"),
        ("Set-Cookie", "a=1"),
        ("Set-Cookie", "b=2"),
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"request": {}}, "entry 2 has no `response`"),
        ("text", "entry 2 is malformed"),
        (har() | {"request": {"method": "GET.", "url": "http://a.test/"}}, "not an HTTP method"),
        (har(content={"size": 5}), "body was not saved"),
        (har(content={"text": "!", "encoding": "base64"}), "entry 2 is malformed"),
        (har(headers=[{"name": "A", "value": "b\rInjected: c"}]), "cannot be sent"),
        (har("http://a.test:8080/"), "ports 80 and 443"),
        (har("http://10.0.0.1/"), "only names"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, entry, message):
    with pytest.raises(InputError, match=f"site.har.*{message}"):
        read_har(saved(tmp_path, har(), entry))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "not readable as JSON"), (b"[]", "not a HAR"), (b"[" * 100_000, "not readable"), (None, "64 MiB")],
    ids=["empty", "other JSON", "deep", "large"],
)
def test_what_is_not_a_har_file_is_refused(tmp_path, content, message):
    with (path := tmp_path / "site.har").open("wb") as file:
        file.truncate(MAX_HAR_BYTES + 1) if content is None else file.write(content)
    with pytest.raises(InputError, match=message):
        read_har(path)


def needing(**fields):
    return Egress(allow=[{"to": "a.test:443", **fields}])


def test_a_secret_comes_from_a_variable_or_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "0123456789")
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbf0123456789\r\n")
    for source in ({"env": "SERVICE_KEY"}, {"file": str(tmp_path / "key")}):
        policy_files = PolicyFiles.model_validate_json(gather(needing(secret=source)))
        assert policy_files.secrets == {"a.test:443": "0123456789"}
        assert "0123456789" not in repr(policy_files)


@pytest.mark.parametrize("value", ["", "tiny", "hunter2-hunter2\nInjected: header"])
def test_a_bad_secret_is_refused_and_not_shown(monkeypatch, value):
    monkeypatch.setenv("SERVICE_KEY", value)
    with pytest.raises(InputError, match="SERVICE_KEY") as error:
        gather(needing(secret={"env": "SERVICE_KEY"}))
    assert "hunter2" not in str(error.value)


def test_only_certificates_leave_an_authority_file(tmp_path):
    key, certificate = authority.create()
    (path := tmp_path / "ca.pem").write_text(key + certificate, newline="\r\n")
    assert PolicyFiles.model_validate_json(gather(needing(ca_file=str(path)))).authorities == {
        "a.test:443": certificate.strip()
    }
    path.write_text(key)
    with pytest.raises(InputError, match="no readable certificate"):
        gather(needing(ca_file=str(path)))


@pytest.mark.parametrize(
    "egress", [needing(secret={"file": "key"}), needing(ca_file="ca"), Egress(sink={"har": "har"})]
)
def test_the_warden_never_reads_them_itself(tmp_path, monkeypatch, egress):
    monkeypatch.chdir(tmp_path)
    for name in ("key", "ca", "har"):
        (tmp_path / name).write_text("0123456789")
    with pytest.raises(InputError, match="did not come with the request"):
        RunState(Policy(egress=egress), Home(tmp_path))
