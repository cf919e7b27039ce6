import shutil
from contextlib import ExitStack
from functools import cache

import pytest
from chat_page import ChatPage
from playwright.sync_api import expect, sync_playwright

from support.adapters import write_adapter
from support.serving import serving

BROWSER_FLAGS = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser(build_dir):
    """One a file: while Playwright runs, no other test could start an event loop."""
    if "QVL_SANITIZE:BOOL=ON" in (build_dir / "CMakeCache.txt").read_text():
        pytest.skip("the page is the same in the sanitized build")
    program = shutil.which("chromium") or pytest.skip("chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=BROWSER_FLAGS)


@pytest.fixture(scope="module")
def servers(qvl, checkpoint):
    """`servers(family, *flags)` gives a server that a file's tests share."""
    with ExitStack() as stack:

        @cache
        def start(family, *flags):
            words = (checkpoint(family), "--served-model-name", "tiny", "--threads", 1, *flags)
            return stack.enter_context(serving(qvl, *words))

        yield start


@pytest.fixture
def open_chat(browser, servers):
    """`open_chat(family, *flags)`. A script error, a breach of the policy or a call elsewhere fails."""
    with browser.new_context(viewport={"width": 900, "height": 700}) as context:
        faults = []
        yield lambda *words: ChatPage(context.new_page(), servers(*words).url, faults)
        assert faults == []


@pytest.fixture(scope="session")
def adapter(checkpoint, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), checkpoint("qwen3_vl"))


@pytest.fixture
def chat(open_chat, adapter):
    return open_chat("qwen3_vl", "--lora-modules", f"pirate={adapter}")
