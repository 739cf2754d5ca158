from browser_support import browser, visit  # noqa: F401 (the fixtures)
