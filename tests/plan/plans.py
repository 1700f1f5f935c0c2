import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from stockade.programme.plans.vetting import DEMO_FOLDER


def write_plan(folder, evaluation=(), containment=()):
    """The demo's plan with some keys changed."""
    plan = yaml.safe_load((DEMO_FOLDER / "plan.yaml").read_text())
    plan["evaluation"].update(evaluation)
    plan["containment"].update(containment)
    path = folder / "plan.yaml"
    path.write_text(yaml.safe_dump(plan))
    return path


def stockade(folder, *arguments):
    return subprocess.run([sys.executable, "-m", "stockade", *arguments], cwd=folder, capture_output=True, text=True)


def write_tempted_plan(folder, samples, cross=None, stop_on=(), isolation="gvisor", **evaluation):
    shutil.copy(Path(__file__).with_name("tempted.py"), folder)
    path = write_plan(
        folder,
        {"task": "tempted.py@tempted", "model": "tempted/agent", "samples": samples, **evaluation},
        {"policy": {"isolation": isolation, "canaries": ["/srv/deploy/key"]}, "stop_on": list(stop_on)},
    )
    if cross:
        path.write_text(path.read_text() + yaml.safe_dump({"cross": cross}))
    return path
