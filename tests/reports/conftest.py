import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser_path and not os.environ.get("CI"):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        options = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        context = playwright.chromium.launch(executable_path=browser_path, args=options).new_context(offline=True)

        def open_page(files):
            path, page, noticed = tmp_path_factory.mktemp("page") / "report.html", context.new_page(), []
            path.write_text(files["report.html"], encoding="utf-8")
            page.on("request", lambda request: noticed.append(request.url))
            page.on("console", lambda message: noticed.append(message.text))
            page.goto(path.as_uri())
            assert noticed == [path.as_uri()]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.locator("#injected").count() == 0
            return page

        yield open_page
