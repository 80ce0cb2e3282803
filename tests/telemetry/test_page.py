"""The status page, in headless Chromium."""

import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.gateway import scripted_worker
from tests.gateway.stack import PATIENCE_S, Stack
from tests.gateway.vocabularies import SMOLLM, reference
from tests.support.programs import require
from tests.telemetry.support import ADMIN_KEY, KEY, MODEL_NAME, SECRET_WORD

MARKUP = "<img src=x onerror=alert(1)><i>text</i>"
expect.set_options(timeout=1000 * PATIENCE_S)


@pytest.fixture(scope="module")
def browser():
    program = require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Fails if the page throws, or asks anyone but its gateway for anything."""
    page, errors, fetched, visited = browser.new_page(), [], [], []
    page.set_default_timeout(1000 * PATIENCE_S)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: fetched.append(request.url))

    def open_page(url):
        visited.append(page.goto(url).url)
        return page

    yield open_page
    page.close()
    assert not errors
    assert all(url.startswith(visited[0]) and KEY not in url for url in fetched)


def submit(page, field, text):
    page.fill(field, text)
    page.press(field, "Enter")


def test_the_page_shows_a_real_server_to_those_with_its_keys(server, visit):
    assert server.http.get("/status", headers={"Authorization": ""}).status_code == 401
    page = visit(server.url)
    submit(page, "#api-key", "wrong")
    expect(page.locator("#sign-in-error")).to_contain_text("refused")
    assert MODEL_NAME not in page.content()

    submit(page, "#api-key", KEY)
    expect(page.locator("#model")).to_have_text(MODEL_NAME)
    for worker in server.workers():
        expect(page.locator(f"#{worker['role']} tbody tr")).to_contain_text(worker["address"])

    submit(page, "#admin-key", KEY)
    expect(page.locator("#experts .note")).to_contain_text("refused")
    submit(page, "#admin-key", ADMIN_KEY)
    page.get_by_role("button", name="Record", exact=True).click()
    expect(page.locator("#experts .note")).to_contain_text("No tokens yet")

    submit(page, "#prompt", f"Tell me about {SECRET_WORD}.")
    phases = "queue", "prefill", "handoff", "decode"
    labels = [re.compile(rf"{phase} [\d.,]+ m?s") for phase in phases]
    expect(page.locator("#timings li")).to_have_text(labels)
    expect(page.locator("#answer")).not_to_be_empty()
    expect(page.locator("#output-rate b")).not_to_have_text("0")
    expect(page.locator("#ttft b")).to_contain_text("s")

    page.get_by_role("button", name="Stop recording").click()
    expect(page.get_by_role("button", name="Record", exact=True)).to_be_visible()
    admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
    record = server.http.get("/dump_expert_distribution_record", headers=admin).json()["data"]
    picks = sum(sum(layer["counts"]) for worker in record for layer in worker["layers"])
    expect(page.locator("#experts .note")).to_contain_text(f"{picks:,} picks")
    colours = page.locator("canvas").evaluate(
        "c => new Set(c.getContext('2d').getImageData(0, 0, c.width, c.height).data).size"
    )
    assert colours > 4


def test_model_output_worker_names_and_errors_stay_text(visit, monkeypatch):
    monkeypatch.setattr(scripted_worker, "secrets", SimpleNamespace(token_hex=lambda _: MARKUP))
    worker = scripted_worker.ScriptedWorker()
    worker.script = [*reference(SMOLLM).encode(MARKUP), reference(SMOLLM).eos_token_id]
    with Stack(SMOLLM, worker) as stack:
        page = visit(str(stack.http.base_url))
        submit(page, "#prompt", "Hello")
        expect(page.locator("#answer")).to_have_text(MARKUP)
        expect(page.locator("#decode tbody")).to_contain_text(MARKUP)
        expect(page.locator("#chat button")).to_have_text("Send")
        assert page.locator("main img, main i").count() == 0

        submit(page, "#prompt", "long " * worker.context_length)
        expect(page.locator("#chat .error")).to_contain_text(str(worker.context_length))
    expect(page.locator("#health")).to_have_text("the gateway does not answer")
