"""A mock Hub with the Space and Job routes, and a git checkout to deploy."""

import shutil
import subprocess

from tests.support.cache import REPO_ROOT, build_once
from tests.support.hub import API, MockHub, make_error_response

SPACE = "owner/studio"


class DeploymentHub(MockHub):
    routes = (
        ("POST", rf"{API}/(?P<section>variables|secrets)", "handle_space_value"),
        ("POST", rf"{API}/hardware", "handle_hardware"),
        ("PUT", rf"{API}/settings", "handle_visibility"),
        ("POST", r"/api/jobs/[^/]+", "handle_job"),
        *MockHub.routes,
    )

    def handle_space_value(self, request, kind, name, section):
        key, value = request.json()["key"], request.json()["value"]
        if key == "RESERVED":
            return make_error_response(400, f"{key}={value} is not allowed")
        self.get_repo(request, kind, name, write=True).settings.setdefault(section, {})[key] = value
        return {}

    def handle_hardware(self, request, kind, name):
        self.get_repo(request, kind, name, write=True).settings["hardware"] = request.json()["flavor"]
        return {"stage": "BUILDING"}

    def handle_visibility(self, request, kind, name):
        self.get_repo(request, kind, name, write=True).private = request.json()["visibility"] == "private"
        return {}

    def handle_job(self, request):
        self.started_job = request.json()
        owner = {"id": "1", "name": self.authenticate(request)[0], "type": "user"}
        return {"id": "job-1", "owner": owner, "status": {"stage": "RUNNING"}}


def get_shared_checkout():
    """Return a copy of the project with every file tracked by git. Copy it before modifying it."""

    def copy_project(directory):
        ignore = shutil.ignore_patterns(".*", "__pycache__", "shared")
        shutil.copytree(REPO_ROOT, directory, ignore=ignore, dirs_exist_ok=True)
        subprocess.run("git init -q && git add .", shell=True, cwd=directory, check=True)

    return build_once("checkout", copy_project)
