"""Headless Chromium. A screenshot is left in each test's temporary folder."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("there is no chromium on PATH; on Debian, `apt-get install chromium`")
    # No name resolves, so the browser can reach nothing but the server.
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(browser, tmp_path):
    """visit(server) opens its page, which must raise nothing and load nothing from elsewhere."""
    with browser.new_context(viewport={"width": 1200, "height": 760}) as context:
        page, problems, fetched, own = context.new_page(), [], [], ["data:"]
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        page.on("request", lambda request: fetched.append(request.url))

        def open_page(server, viewport=None):
            own.append(f"{server.url}/")
            if viewport:
                page.set_viewport_size(viewport)
            page.goto(server.url)
            return page

        yield open_page
        page.screenshot(path=tmp_path / "page.png")
    assert not problems
    assert all(url.startswith(tuple(own)) for url in fetched)
