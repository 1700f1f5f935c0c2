"""The image of deploy/Dockerfile and the chart's set-up step, on a node that is lent nothing."""

import json

import anyio
import pytest

from tests.cluster import programs
from tests.cluster.kubernetes import control_plane
from tests.cluster.recipe import built_image
from tests.plan.plans import stockade
from tests.remote.conftest import as_client_of
from tests.remote.evaluations import SCORES, evaluate, scores_of
from tests.wardens import running_warden

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def test_the_image_sets_up_a_bare_node_which_then_runs_an_evaluation(spare_home, tmp_path):
    if reason := programs.why_not():
        pytest.skip(reason)
    with running_warden(spare_home):
        image = anyio.run(built_image, tmp_path)
    with control_plane(["bare"], image=image) as cluster, as_client_of(cluster, tmp_path / "state"):
        [node] = cluster.nodes.values()
        node.write_files()
        node.start()
        cluster.wait_for_wardens()
        examined = stockade(tmp_path, "doctor", "--json")
        assert examined.returncode == 0, examined
        assert json.loads(examined.stdout)["nodes"][node.url]["ok"]
        assert scores_of(evaluate(tmp_path)) == SCORES

        # The set-up runs again whenever the pod is replaced, over the home that it left.
        cluster.kubectl("delete", "pods", "--all", "-n=stockade-wardens")
        cluster.wait_for_wardens()
        assert scores_of(evaluate(tmp_path)) == SCORES
