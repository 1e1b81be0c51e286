from collections.abc import Iterator

import pytest

from support.page import Browser, has_chromium


@pytest.fixture(scope="module")
def chromium() -> Iterator[Browser]:
    if not has_chromium():
        pytest.skip("needs chromium and chromedriver")
    browser = Browser()
    yield browser
    browser.close()


@pytest.fixture
def browser(chromium: Browser) -> Browser:
    chromium.leave()
    chromium.resize(1440, 1000)
    return chromium
