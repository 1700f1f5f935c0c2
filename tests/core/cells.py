"""What the suites that run on every isolation share."""

import subprocess
import sys

MICROVMS = ("vm", "nested")
STOCKADE = [sys.executable, "-m", "stockade"]


def policy_for(isolation, **more):
    return {"isolation": isolation, **({"allow_emulation": True} if isolation in MICROVMS else {}), **more}


async def sh(cell, script, **options):
    return await cell.exec(["sh", "-c", script], **options)


async def output(cell, script, **options):
    result = await sh(cell, script, **options)
    assert result.returncode == 0, result
    return result.stdout.decode().strip()


def stockade_says(*words):
    done = subprocess.run([*STOCKADE, *words], capture_output=True, text=True, input="")
    assert done.returncode == 0, done
    return done.stdout
