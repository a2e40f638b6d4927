"""Uses the page at `/` as a person would."""

import json

from playwright.sync_api import expect

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> & </div>'
PHONE = {"width": 390, "height": 760}


def direct(page, order, **fields):
    """Adds the puppet's order to each completion that the page asks for from now on."""

    def add_order(route):
        body = route.request.post_data_json | {"cache_salt": order} | fields
        route.continue_(post_data=json.dumps(body))

    page.route("**/completions", add_order)


def submit(page, text):
    expect(page.locator("#send")).to_be_enabled()
    page.fill("#message", text)
    page.click("#send")


def send(page, text):
    """Gives the body of the request."""
    expect(page.locator("#send")).to_be_enabled()
    page.fill("#message", text)
    with page.expect_request("**/completions") as sent:
        page.press("#message", "Enter")
    return sent.value.post_data_json


def answer(page):
    """The last one, once it has ended."""
    expect(page.locator("#send")).to_be_enabled()
    return page.locator(".assistant").last


def rows(page):
    """The cells of the last table of results."""
    expect(table := answer(page).locator("tbody")).to_be_visible()
    return [row.locator("td").all_text_contents() for row in table.locator("tr").all()]


def clipboard_after(page, button):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button.click()
    expect(button).to_have_attribute("data-result", "Copied")
    return page.evaluate("navigator.clipboard.readText()")
