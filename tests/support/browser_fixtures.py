import pytest


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import launch_chromium

    with launch_chromium() as browser:
        yield browser
