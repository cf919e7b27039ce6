"""The page as a user sees it, in a browser tab."""

import json
from pathlib import Path

from playwright.sync_api import Locator, Page, Route, expect

from support.program import Json
from support.vocabulary import TOKEN_IDS

# Every token of the tiny models' reply is an "a", and it ends only at a limit.
ENDLESS = {"logit_bias": {str(ord("a")): 100}}


def saying(text: str) -> Json:
    return {"structured_outputs": {"choice": [text]}}


def emitting(*tokens: str) -> Json:
    """These very tokens, even special ones. Each stands once, and none may be in the prompt."""
    bias = {TOKEN_IDS[token]: 100 - 12 * place for place, token in enumerate(tokens)}
    return {"logit_bias": bias, "repetition_penalty": 100, "temperature": 0, "max_tokens": len(tokens)}


class ChatPage:
    def __init__(self, page: Page, url: str, faults: list[str]):
        self.page = page
        self.requests: list[Json] = []  # as the page wrote them
        self.steering: Json = {}
        self.draft = page.get_by_role("textbox", name="Message")
        self.error = page.get_by_role("alert")
        self.tray = page.locator("#tray .name")
        self.turns = page.get_by_role("article")
        self.reply = self.turns.last.locator(".reply")
        self.answer = self.reply.locator(".answer")
        self.notes = self.reply.locator(".notes p")
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: url in sent.url or faults.append(sent.url))
        page.route("**/v1/chat/completions", self._steer)
        page.goto(url)

    def _steer(self, route: Route) -> None:
        """The real server answers, with fields added that decide what its random model says."""
        request = json.loads(route.request.post_data)
        self.requests.append(request)
        route.continue_(post_data=json.dumps(request | self.steering))

    def button(self, name: str) -> Locator:
        return self.page.get_by_role("button", name=name, exact=True)

    def attach(self, *files: Path) -> None:
        with self.page.expect_file_chooser() as chooser:
            self.button("Attach pictures, PDFs or video").click()
        chooser.value.set_files(files)

    def send(self, text: str, steering: Json) -> None:
        self.steering = steering
        self.draft.fill(text)
        self.draft.press("Enter")

    def ask(self, text: str, steering: Json) -> None:
        """Send, and wait for the reply's end."""
        self.send(text, steering)
        expect(self.button("Send")).to_be_visible()
        assert self.error.all_inner_texts() == []

    def set(self, settings: dict[str, str]) -> None:
        self.button("Settings").click()
        for label, value in settings.items():
            self.page.get_by_label(label).fill(value)
        self.button("Save").click()

    def marks(self) -> list[tuple[str, list[float]]]:
        """Each label, with its mark's left, top, right and bottom on screen as fractions of the picture."""
        return self.reply.locator(".frame").evaluate("""frame => {
            const whole = frame.getBoundingClientRect();
            const x = (at) => (at - whole.left) / whole.width, y = (at) => (at - whole.top) / whole.height;
            return [...frame.querySelectorAll(".mark")].map((mark) => {
                const { left, top, right, bottom } = mark.getBoundingClientRect();
                return [mark.querySelector(".label").textContent, [x(left), y(top), x(right), y(bottom)]];
            });
        }""")
