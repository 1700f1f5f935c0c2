import pytest

from stockade.errors import InputError
from tests.compose.projects import project


def builder(image, base):
    return f"{{image: {image}, build: {{dockerfile_inline: FROM {base}}}}}"


def test_whoever_builds_a_name_is_stocked_before_those_who_use_it(tmp_path):
    text = f"""
        services:
          default: {{image: "docker.io/library/top:latest"}}
          top: {builder("top", "debian")}
          base: {builder("debian", "debian")}
    """
    assert list(project(tmp_path, text).suppliers.items()) == [
        ("base", {}),
        ("top", {"debian:latest": "base"}),
        ("default", {"top:latest": "top"}),
    ]


def test_a_name_with_two_meanings_and_a_circle_are_refused(tmp_path):
    text = f"services: {{default: {{image: app}}, a: {builder('app', 'debian')}, b: %s}}"
    assert project(tmp_path, text % builder("app", "debian")).suppliers["default"] == {"app:latest": "a"}
    with pytest.raises(InputError, match="`a` and `b` build differently"):
        project(tmp_path, text % builder("app", "alpine"))
    with pytest.raises(InputError, match="in a circle"):
        project(tmp_path, text % builder("debian", "app"))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("service:absent", "which no other service builds"),
        ("service:default", "which no other service builds"),
        ("https://example.test/a.git", "not a folder here"),
        ("absent", "not a folder here"),
        ("/etc", "outside the task's own files"),
    ],
)
def test_a_context_that_is_not_the_tasks_own_is_refused(tmp_path, given, cause):
    build = f"{{dockerfile_inline: FROM named, additional_contexts: ['named={given}']}}"
    with pytest.raises(InputError, match=cause):
        project(tmp_path, f"services: {{default: {{build: {build}}}}}")
