"""The page's Markdown, against markdown-it-py and against hostile text."""

import random
import re
import time

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from support.page import MARKUP, PHONE, answer, clipboard_after, direct, send

pytestmark = pytest.mark.slow

# It gives the element, once each piece has been shown in turn.
SHOW = """async (pieces) => {
  const { MarkdownView } = await import("./markdown_view.js");
  const root = Object.assign(document.createElement("div"), { className: "text" });
  document.getElementById("turns").replaceChildren(root);
  const view = new MarkdownView(root);
  let text = "";
  for (const piece of pieces) view.show((text += piece));
  root.getBoundingClientRect();
  return root;
}"""
USUAL = [
    "# Title\n\nSome *light*, **heavy**, ***both***, _under_ and ~~gone~~ text.\n\n## Next ##",
    "Title\n===\nSub\n---\n\n* * *\ntext",
    "**bold with *inner* text** and *light with **inner** text*, **`code`**: `` a`b ``",
    "snake_case_name, 2 * 3 * 4, a \\*star\\*, `**raw**`, **open and `open",
    "1. **One**: first\n   - a\n   - b\n     1. deep\n2. Two\nlazy\n\n   More.\n\nAfter.",
    "Steps:\n- a\n- b\n\n7. seven\n\n8. eight\n# End",
    "1. Run:\n   ```sh\n   make\n     # all\n\n   ```\n2. Done",
    "```python\ndef f():\n\treturn '**x**'  # <b>\n```\n~~~\n```\n~~~\n````\n```\n````",
    "Code:\n\n    a = 1\n\n      b = 2\n\nDone.",
    "> Quote\n> > deeper\n>\n> - item\n\nOut",
    "Table:\n| a | *b* |\n|:--|--:|\n| 1 \\| 2 | `c` |\n| | d |\n\nx | y\n-|-\n1|2",
    "这是**重点**的。\r\n\r\n- a\r\n- b\r\n\r\n```\r\nc\r\n```\r\nd",
]
FRAGMENTS = [
    *(
        "\n",
        "\n",
        "\n\n",
        " ",
        "  ",
        "    ",
        "\t",
        "\r\n",
        "a",
        "b c",
        "1",
        "1. ",
        "- ",
        "> ",
        "# ",
    ),
    *("*", "**", "_", "~~", "`", "```", "~~~", "|", "a|b\n", "-|-", "|:-:|", "---", "===", "\\"),
    *("[", "](", ")", "![x](http://example.invalid/a.png)", "[x](javascript:alert(1))", MARKUP),
    *("<script>", "&lt;", '" onclick="', "<a href=//example.invalid>", "http://example.invalid"),
]
TAGS = "p|h[1-6]|hr|blockquote|[uo]l|li|t(able|head|body|[rhd])|fig(ure|caption)|pre|code"
ATTRIBUTES = 'class="(copy|address|left|center|right)"|start="[0-9]+"|aria-label="Copy the code"'
ALLOWED = re.compile(rf"</?({TAGS}|em|strong|del|span|button)( ({ATTRIBUTES}))*>")
SIZE = 200_000
HOSTILE = {
    **{unit: unit * (SIZE // len(unit)) for unit in ("*", "[", ">", "`", "|", "\\", "- ", "1. ")},
    **{unit: unit * (SIZE // len(unit)) for unit in ("*a ", "a* ", "[a](", "a|\n", "- a\n", "\n")},
    "nested marks": "*a _b " * (SIZE // 12) + "c_ d* " * (SIZE // 12),
    "ticks of every length": " ".join("`" * length for length in range(1, 630)),
    "stairs": "".join(f"{'  ' * depth}- a\n" for depth in range(440)),
    "wide table": "a|" * 9000 + "\n" + "-|" * 9000 + "\n" + "b|\n" * 9000,
    "accents": "a" + "\N{COMBINING ACUTE ACCENT}" * SIZE,
    "blanks": f"# a{' ' * SIZE}b\nc{' ' * SIZE}d",
}


@pytest.fixture
def page(visit, json_server):
    return visit(json_server)


def html_of(page, *pieces):
    return page.evaluate(f"async (pieces) => (await ({SHOW})(pieces)).innerHTML", list(pieces))


def outline(html):
    """Tags and words, less what is only a matter of style."""
    html = re.sub(r"<figcaption>.*?</figcaption>|</?figure>", "", html).replace("del>", "s>")
    html = re.sub(r' (class|style)="[^"]*"| start="1"| /(?=>)', "", html)
    parts = re.split(r"(<pre>.*?</pre>)", html.replace("\r", ""), flags=re.DOTALL)
    parts[::2] = [
        " ".join(re.findall(r"<[^>]+>|[^<\s]+", re.sub("</?p>", " ", p))) for p in parts[::2]
    ]
    return "".join(parts)


def test_usual_markdown_reads_as_in_markdown_it(page):
    reference = MarkdownIt("js-default")
    for text in USUAL:
        expected = reference.render(text).replace("\n</code>", "</code>")
        assert outline(html_of(page, text)) == outline(expected), text


def test_formulas_names_and_links_lose_nothing(page):
    text = r"2*3*4, x**2 + y**2, __init__, \(a_1 + b_2\), C:\Users, http://example.invalid/_a_/"
    assert html_of(page, text) == f"<p>{text}</p>"
    html_of(page, "[**Docs**](http://example.invalid/a_(b)) ![cat](/health)")
    expect(page.locator("#turns")).to_have_text("Docs (http://example.invalid/a_(b)) cat (/health)")


def test_any_text_gives_only_our_tags_however_the_stream_is_split(page):
    draw = random.Random(0)
    noise = ("".join(draw.choices(FRAGMENTS, k=draw.randint(1, 50))) for _ in range(400))
    for text in (*USUAL, "\n\n".join(USUAL), *noise):
        cuts = sorted(draw.choices(range(len(text)), k=5))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = html_of(page, text)
        assert html_of(page, *text) == html_of(page, *pieces) == whole, text
        assert all(map(ALLOWED.fullmatch, re.findall("<[^>]*>", whole))), text


def test_the_browser_refuses_markup_from_a_string(page):
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.createElement('div').innerHTML = '<b>a</b>'")


def test_hostile_answers_are_shown_in_linear_time(page):
    """Each takes a few seconds at most, and anything quadratic takes minutes."""
    measure = """(root) => {
      const depth = ({ children }) => 1 + [...children].reduce((a, b) => Math.max(a, depth(b)), 0);
      return depth(root);
    }"""
    for name, text in HOSTILE.items():
        began = time.monotonic()
        root = page.evaluate_handle(SHOW, [text])
        assert time.monotonic() - began < 20, name
        assert root.evaluate(measure) < 64, name


def test_what_is_shown_stays_in_place_as_an_answer_grows(page):
    script = """async () => {
      const { MarkdownView } = await import("./markdown_view.js");
      const root = document.getElementById("turns");
      const view = new MarkdownView(root);
      let text = "First.\\n\\nSecond.\\n\\n```\\ncode";
      view.show(text);
      const button = root.querySelector("button");
      getSelection().selectAllChildren(root.querySelector("code"));
      root.firstChild.textContent = "Never drawn again.";
      for (const piece of [" more", "\\n```", "\\n\\nEnd."]) view.show((text += piece));
      return [button.isConnected, String(getSelection()).slice(0, 4), root.firstChild.textContent];
    }"""
    assert page.evaluate(script) == [True, "code", "Never drawn again."]


def test_code_is_copied_as_it_was_written_and_fits_a_phone(visit, json_server):
    code = f"if a < b:\n\tprint('**{'wide ' * 20}**')"
    page = visit(json_server, PHONE)
    direct(page, f"say:Run **this**:\n```python\n{code}\n```\n|a|b|\n|-|-|\n|1|2|")
    send(page, "Code?")
    button = answer(page).get_by_label("Copy the code")
    expect(button).to_be_in_viewport(ratio=1)
    assert clipboard_after(page, button) == code
    assert page.evaluate("document.getElementById('turns').scrollWidth") <= PHONE["width"]

    # As on a page from another machine, over plain HTTP.
    page.evaluate("navigator.clipboard.writeText('')")
    page.evaluate("Object.defineProperty(navigator, 'clipboard', { value: undefined })")
    button.click()
    page.press("#message", "ControlOrMeta+v")
    expect(page.locator("#message")).to_have_value(code)
