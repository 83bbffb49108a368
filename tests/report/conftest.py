import os
from pathlib import Path

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from testing.browser import PROGRAM_NAMES, find_programs, start_browser

TIMEOUT_SECONDS = 20


class Page:
    """The browser's current page, addressed by CSS selectors."""

    def __init__(self, driver, download_directory):
        self.driver = driver
        self.download_directory = download_directory

    def open_file(self, path: Path):
        self.driver.get("about:blank")  # forget the previous test's fragment and form state
        self.driver.get(path.as_uri())

    def evaluate_script(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def find_element(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def click_element(self, selector):
        self.find_element(selector).click()

    def follow_link(self, selector):
        url = self.find_element(selector).get_property("href")
        self.click_element(selector)
        self.wait_until(lambda: self.driver.current_url == url)
        self.wait_until(lambda: self.evaluate_script("document.readyState") == "complete")

    def get_texts(self, selector):
        """Return the text of each visible element."""
        script = """[...document.querySelectorAll(arguments[0])]
            .filter(element => element.checkVisibility()).map(element => element.textContent)"""
        return self.evaluate_script(script, selector)

    def get_text(self, selector):
        [text] = self.get_texts(selector)
        return text

    def get_rectangles(self, selector):
        script = """[...document.querySelectorAll(arguments[0])]
            .map(element => element.getBoundingClientRect().toJSON())"""
        return self.evaluate_script(script, selector)

    def wait_until(self, condition):
        WebDriverWait(self.driver, TIMEOUT_SECONDS, poll_frequency=0.05).until(
            lambda _: condition()
        )


@pytest.fixture(scope="session")
def get_page(tmp_path_factory):
    """Start each browser once, at its first use."""
    pages = {}

    def get_page(browser_name):
        if not all(find_programs(browser_name)):
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop(f"this test needs {' and '.join(PROGRAM_NAMES[browser_name])}")
        if browser_name not in pages:
            directory = tmp_path_factory.mktemp("downloads")
            pages[browser_name] = Page(start_browser(browser_name, directory), directory)
        return pages[browser_name]

    yield get_page
    for page in pages.values():
        page.driver.quit()


@pytest.fixture
def chromium(get_page):
    """Fails the test on a script error, a missing file or a request that the page's CSP blocks."""
    page = get_page("chromium")
    yield page
    assert page.driver.get_log("browser") == []


@pytest.fixture(params=["chromium", "firefox"])
def page(request, get_page):
    if request.param == "chromium":
        return request.getfixturevalue("chromium")
    return get_page("firefox")
