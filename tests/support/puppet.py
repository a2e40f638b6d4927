"""The `aotpack` command, with a model that a test can direct. All but the logits is real.

usage: puppet.py TEMPLATE run ..., where TEMPLATE is a key of TEMPLATES. A request directs the model
through its `cache_salt`: "say:TEXT", "slow", "hold", "nan" or "die". Until `release`, those that
say "hold" move only in a step with some other request, and a regex that begins so does not compile,
a body with the field "hold" is not validated, and a PNG that is HELD_WIDTH wide is not decoded.
A request with no `cache_salt` says what the last `line(TEXT)` in its prompt holds.
"""

import json
import re
import signal
import sys
import time

from tokenizers import AddedToken, Tokenizer

_TURNS = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool.function.name }} {% endfor %}"
    "<|im_end|>\n{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls %}<tool_call>CALL</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is true %}<think>\n"
    "{% elif enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
# Short templates with the traits of Qwen's two kinds. `own` keeps the package's.
TEMPLATES = {
    "own": None,
    "json": _TURNS.replace(
        "CALL",
        '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments|tojson }}}',
    ),
    "xml": _TURNS.replace(
        "CALL",
        "<function={{ call.function.name }}>{% for key, value in call.function.arguments|items %}"
        "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function>",
    ),
}
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
HELD_WIDTH = 77


def command(template="own"):
    """For `serving`. -P keeps this folder's `tokenizers` from hiding the library."""
    return sys.executable, "-P", __file__, template


def line(text):
    """For a client that is left at its defaults. A message or a tool's result can carry it."""
    return f"[say]{text}[/say]"


def release(server):
    """Lets go of all that is held, which must have reached the server's engine or compiler."""
    server.process.send_signal(signal.SIGUSR1)


def _use_template(template, with_tag_tokens):
    from aotpack.runtime.package import Package

    read = Package.text

    def text(package, member):
        original = read(package, member)
        if member == "chat.json":
            return json.dumps(json.loads(original) | {"templates": {"default": template}})
        if member == "tokenizer.json" and with_tag_tokens:
            tokenizer = Tokenizer.from_str(original)
            tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
            return tokenizer.to_str()
        return original

    Package.text = text


def _take_directions():
    from aotpack.runtime.engine.generation import Generation
    from aotpack.runtime.engine.model_runner import ModelRunner

    start, prepare, execute = Generation.__init__, Generation.prepare_draw, ModelRunner._forward

    def start_with_script(self, prompt, listener, **given):
        start(self, prompt, listener, **given)
        tokenizer = given["tokenizer"]
        if prompt.cache_salt:
            lines = re.findall(r"(?s)^say:(.*)", prompt.cache_salt)
        else:
            text = tokenizer.decode(list(prompt.token_ids), skip_special_tokens=False)
            lines = re.findall(r"(?s)\[say](.*?)\[/say]", text)
        self.script = [*tokenizer.encode(lines[-1]).ids, given["end_ids"][0]] if lines else []

    def prepare_as_directed(self, output, row):
        order = self.prompt.cache_salt
        if order == "slow":
            time.sleep(0.02)
        elif order == "nan":
            output[row, 3] = float("nan")
        elif self.script:
            output[row, self.script.pop(0)] += 1000
        return prepare(self, output, row)

    def execute_or_die(self, chunks, *more):
        if any(chunk.request.prompt.cache_salt == "die" for chunk in chunks):
            raise MemoryError("directed")
        return execute(self, chunks, *more)

    Generation.__init__, Generation.prepare_draw = start_with_script, prepare_as_directed
    ModelRunner._forward = execute_or_die


def _hold_until_released():
    from PIL.PngImagePlugin import PngImageFile

    from aotpack.runtime.engine.grammars.compiler import GrammarCompiler
    from aotpack.runtime.engine.scheduler import Scheduler
    from aotpack.runtime.server.openai.protocol import CompletionRequest

    add, schedule, compile_ = Scheduler.add, Scheduler.schedule, GrammarCompiler._compile
    held = set()
    signal.signal(signal.SIGUSR1, lambda *_: held.clear())

    def add_and_hold(self, request):
        if request.prompt.cache_salt == "hold":
            held.add(request)
        add(self, request)

    def schedule_unless_held(self):
        chunks = schedule(self)
        if all(chunk.request in held for chunk in chunks):
            time.sleep(0.005)
            return []
        return chunks

    def hold(name):
        held.add(token := object())
        print(f"Holding {name}\n", end="", flush=True)
        while token in held:
            time.sleep(0.005)

    def compile_unless_held(self, sources):
        if sources[0].text.startswith("hold"):
            hold(sources[0].text)
        return compile_(self, sources)

    def decode_unless_held(self, decode=PngImageFile.load_prepare):
        if self.width == HELD_WIDTH:
            hold("a picture")
        decode(self)

    class HeldField:
        """Among a field's harmless values, which validation looks through."""

        def __eq__(self, value):
            hold("a body")
            return True

    PngImageFile.load_prepare = decode_unless_held
    CompletionRequest.unsupported["hold"] = (HeldField(),)

    Scheduler.add, Scheduler.schedule = add_and_hold, schedule_unless_held
    GrammarCompiler._compile = compile_unless_held


if __name__ == "__main__":
    from aotpack.cli.main import main
    from aotpack.runtime.server import middleware

    name = sys.argv.pop(1)
    if TEMPLATES[name]:
        # One kind of each: tags that are single tokens, as Qwen's are, and tags spelled out.
        _use_template(TEMPLATES[name], with_tag_tokens=name == "json")
    _take_directions()
    _hold_until_released()
    middleware.BODY_PROGRESS_SECONDS = 2
    main()
