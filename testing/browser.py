"""Headless Chromium and Firefox, driven by Selenium."""

import shutil
import sys
from pathlib import Path

from selenium import webdriver

# For each browser, the names of its program and of its WebDriver server.
PROGRAM_NAMES = {
    "chromium": ("chromium", "chromedriver"),
    "firefox": ("firefox-esr", "geckodriver"),
}


def find_programs(browser_name):
    """Return the paths of the browser and of its driver, with None for one that is missing."""
    environment_directory = Path(sys.executable).parent
    return [
        shutil.which(name) or shutil.which(name, path=environment_directory)
        for name in PROGRAM_NAMES[browser_name]
    ]


def start_browser(browser_name, download_directory):
    """Start a browser. Both paths are explicit, so Selenium downloads nothing."""
    browser_path, driver_path = find_programs(browser_name)
    if browser_name == "chromium":
        options = webdriver.ChromeOptions()
        options.binary_location = browser_path
        options.add_argument("--headless")
        options.add_argument("--no-sandbox")  # CI runs as root
        options.add_argument("--disable-dev-shm-usage")
        preferences = {"download.default_directory": str(download_directory)}
        options.add_experimental_option("prefs", preferences)
        options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
        driver = webdriver.Chrome(options, webdriver.ChromeService(driver_path))
    else:
        options = webdriver.FirefoxOptions()
        options.binary_location = browser_path
        options.add_argument("--headless")
        options.set_preference("browser.download.folderList", 2)  # use browser.download.dir
        options.set_preference("browser.download.dir", str(download_directory))
        options.set_preference("dom.w3c_touch_events.enabled", 1)
        driver = webdriver.Firefox(options, webdriver.FirefoxService(driver_path))
    driver.set_window_size(1280, 1000)
    return driver
