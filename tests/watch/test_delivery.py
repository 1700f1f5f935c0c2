import glob
import json
import os
import subprocess
import sys

import pytest

from stockade.errors import InputError
from stockade.evidence.verify import verify
from stockade.spec.home import Home
from stockade.spec.policy.policy import Policy
from stockade.warden.supervision.alert_sender import resume
from stockade.warden.supervision.run_supervisor import RunSupervisor
from tests.watch.receivers import Rsyslog, until, webhook

pytestmark = pytest.mark.anyio


def supervised(tmp_path, uid=0, conditions=None, **response):
    return RunSupervisor(Home(tmp_path), "run-1", Policy(response=response), conditions or {}, uid)


def alert(run, detail):
    run.record.add("cell-1", "trigger", {"trigger": "canary_read", "action": "stop", "detail": detail}, alert=True)


@pytest.mark.parametrize("tls", [False, True])
async def test_rsyslog_gets_every_record_across_an_outage(tmp_path, monkeypatch, tls):
    if tls and not glob.glob("/usr/lib/*/rsyslog/lmnsd_gtls.so"):
        pytest.skip("rsyslog-gnutls is not installed")
    collector = Rsyslog(tmp_path, tls)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    collector.start()
    try:
        long = {"a": "some words " * 700, "b": "more words " * 700}
        async with supervised(tmp_path, conditions=long, syslog=collector.url) as run:
            alert(run, "before\n<13>1 - - stockade run-1 event - forged")
            await until(lambda: len(collector.received()) == 2)
            collector.stop()
            for number in range(2000):
                run.record.add("cell-1", "process.exec", {"pid": number})
            await until(lambda: run.record._senders[0].error)
            collector.start()
        seal = await until(lambda: collector.received("seal"))
    finally:
        collector.stop()
    assert collector.received() == (run.record.folder / "events.jsonl").read_text().splitlines()
    assert json.loads(seal[0])["head"] == run.record.head["hash"]
    assert not list((tmp_path / "outbox").iterdir())


async def test_a_webhook_is_tried_until_it_takes_each_alert_in_order(tmp_path):
    with webhook() as hook:
        hook.status = 503
        async with supervised(tmp_path, webhook=hook.url) as run:
            alert(run, "<!channel> first")
            run.record.add("cell-1", "process.exec", {"argv": ['"fields":{"alert":true']})
            alert(run, "second")
            await until(lambda: len(hook.refused) >= 2)
            hook.status = 200
            await until(lambda: len(hook.taken) == 2)
    assert [body["event"]["fields"]["detail"] for body in hook.taken] == ["<!channel> first", "second"]
    assert hook.taken[0]["id"] == hook.refused[0]["id"] and "channel" not in hook.taken[0]["text"]
    assert "s3cr3t" not in (run.record.folder / "events.jsonl").read_text()
    assert verify(run.record.folder).state == "whole"


CRASH = """
import asyncio, os, pathlib, sys
from tests.watch.test_delivery import alert, supervised
async def main():
    async with supervised(pathlib.Path(sys.argv[1]), webhook=sys.argv[2]) as run:
        alert(run, "owed")
        os._exit(0)
asyncio.run(main())
"""


async def test_the_next_warden_delivers_what_a_crashed_one_owed(tmp_path, pytestconfig):
    with webhook() as hook:
        hook.status = 503
        subprocess.run([sys.executable, "-c", CRASH, tmp_path, hook.url], check=True, cwd=pytestconfig.rootpath)
        assert verify(tmp_path / "evidence/run-1").state == "unsealed"
        hook.status = 200
        resume(Home(tmp_path))
        await until(lambda: not list((tmp_path / "outbox").iterdir()))
    assert hook.taken[0]["event"]["fields"]["detail"] == "owed"


async def test_only_root_chooses_where_the_warden_sends(tmp_path):
    with webhook() as hook:
        with pytest.raises(InputError, match=r"Only root may set `response\.webhook`"):
            await supervised(tmp_path, uid=1234, webhook=hook.url).__aenter__()
        Home(tmp_path).host_policy.write_text(f"response: {{webhook: '{hook.url}'}}")
        async with supervised(tmp_path, uid=1234, webhook=hook.url) as run:
            alert(run, "allowed")
    assert len(hook.taken) == 1


async def test_only_the_runs_user_can_read_its_record_and_cannot_change_it(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("changing user needs root")
    async with supervised(tmp_path, uid=61001) as run:
        pass

    def may(uid, script):
        return not subprocess.run(["sh", "-c", script], cwd=run.record.folder, user=uid, group=61000).returncode

    assert may(61001, "grep -q run.start events.jsonl") and not may(61002, "grep -q run.start events.jsonl")
    assert not may(61001, "echo >>events.jsonl") and not may(61001, "rm -f seal.json")


async def test_only_root_pins_a_name_to_an_address(tmp_path):
    policy = Policy(egress={"hosts": {"own.example.test": "127.0.0.1"}})
    with pytest.raises(InputError, match="Only root may pin"):
        await RunSupervisor(Home(tmp_path), "run-1", policy, {}, 1234).__aenter__()
