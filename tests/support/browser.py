"""Drives the page in Chromium."""

import shutil
from contextlib import closing, contextmanager

import pytest

from tests.support.servers import wait_until

# Sets window.injected if the page evaluates it as HTML, a template literal or Handlebars.
INJECTION_TEXT = "<img src=x onerror='window.injected=1'> **bold** ${window.injected=1} {{x}}"
PHONE_VIEWPORT = {"width": 375, "height": 740}
_DISABLED_FEATURES = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,"  # two hidden pages that Chromium would load for every context
    # This switch replaces Playwright's own, which has these.
    "AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,MediaRouter,OptimizationHints,PaintHolding"
)
_CHROMIUM_ARGUMENTS = [
    f"--disable-features={_DISABLED_FEATURES}",
    "--disable-gpu",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def launch_chromium():
    from playwright.sync_api import expect, sync_playwright

    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs the chromium executable")
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=executable, args=_CHROMIUM_ARGUMENTS)) as browser,
    ):
        yield browser


@contextmanager
def open_page(browser, server, **options):
    """Open the page as a new user. Fail on exit after a script error, an injection or a request to another host."""
    with closing(browser.new_context(**options)) as context:
        page, urls, errors = context.new_page(), [], []
        context.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.set_default_timeout(60_000)
        page.goto(server.url)
        wait_for_estimate(page)
        yield page
        assert not errors, errors
        assert page.evaluate("window.injected") is None
        assert not [url for url in urls if not url.startswith((f"{server.url}/", "blob:", "data:"))]
        assert "Traceback" not in server.read_log()


def wait_for_estimate(page):
    """Wait until no upload runs and the estimate is that of the form as it is now."""
    page.locator('#estimate[aria-busy="false"]:not(:has-text("Uploading…"))').wait_for()


def get_control(scope, label):
    return scope.get_by_label(label, exact=True)


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def expand_sections(scope, *titles):
    for title in titles:
        section = scope.locator("details", has=scope.locator(f'summary strong:text-is("{title}")')).first
        if section.get_attribute("open") is None:
            section.locator("summary").first.click()


def upload_files(page, control_id, *paths):
    page.locator(f"#{control_id}-input").set_input_files(paths)


def fill_request(page, prompt, canvas, duration, steps):
    expand_sections(page, "LoRAs and advanced")
    for label, value in {"Prompt": prompt, "Size": canvas, "Length": duration, "Steps": steps}.items():
        get_control(page.locator("#form"), label).fill(str(value))


def is_call(request, name):
    """Return whether `request` calls the page's handler `name`."""
    return request.url.endswith(f"/studio/calls/{name}")


def intercept_first_call(page, name):
    """Suspend the first call of the handler `name`. Returns the list to which its route is appended."""
    intercepted = []

    def handle_route(route):
        if intercepted:
            return route.fallback()
        intercepted.append(route)

    page.route(f"**/studio/calls/{name}", handle_route)
    return intercepted


def download_result(page, path):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    download.value.save_as(path)
    return path


def wait_for_route(page, intercepted):
    """Return the first intercepted route. Playwright runs route handlers only during its own calls."""
    return wait_until(lambda: page.wait_for_timeout(20) or intercepted, 60)[0]
