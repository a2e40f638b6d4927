"""A draft model changes no answer. The tiny model drafts for itself, with noise where asked."""

import json
import threading
from contextlib import contextmanager
from itertools import count

import numpy as np
import pytest

from aotpack.runtime import (
    LLM,
    OptionError,
    PackageError,
    SamplingParams,
    StructuredOutputsParams,
)
from aotpack.runtime.engine import draft_policy
from aotpack.runtime.package import Package
from aotpack.targets.cpu.run.executor import CpuExecutor
from support.packages import altered
from support.server import serving

PROMPTS = [[40, 41, 42] * 7, [*range(50, 70), 50], [9]]
FEW_TOKENS = {40: 30, 41: 29, 42: 28}
SAMPLED = {"seed": 1, "top_p": 0.9, "logit_bias": FEW_TOKENS}
CASES = {
    "greedy": {"temperature": 0, "logit_bias": FEW_TOKENS},
    "sampled": SAMPLED | {"logprobs": 2, "prompt_logprobs": 1},
    "penalties": SAMPLED | {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "stop id": SAMPLED | {"stop_token_ids": [42], "min_tokens": 20},
    "grammar": {"seed": 6, "structured_outputs": StructuredOutputsParams(regex="(1,[23];){9}")},
}


@pytest.fixture(scope="module")
def plain(tiny_package):
    with LLM(tiny_package, threads=1) as llm:
        yield llm


@pytest.fixture
def drafting(tiny_package, monkeypatch):
    """The draft model passes for a small one. `change` alters its logits."""
    monkeypatch.setattr(draft_policy, "relative_cost", lambda *_: 0.1)

    @contextmanager
    def start(main=tiny_package, draft=tiny_package, change=None, **options):
        with LLM(main, threads=1, speculative_config=config(draft), **options) as llm:
            if change:
                executor = llm._frontend.engine._draft.executor
                run = executor.run
                executor.run = lambda *arguments: [change(run(*arguments)[0])]
            yield llm
            llm.stats()  # waits for aborts
            assert all(pool.free == pool.size for pool in proposer(llm).caches.pools)

    return start


def config(draft, **more):
    return {"method": "draft_model", "model": draft, **more}


def proposer(llm):
    return llm._frontend.engine.spec_decoder.draft_model


def noise():
    random = np.random.default_rng(0)
    return lambda logits: logits + random.normal(size=logits.shape)


def answers(llm, prompts, max_tokens=40, **params):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **params)
    return [(each.outputs, each.prompt_logprobs) for each in llm.generate(prompts, params)]


@pytest.mark.parametrize("case", CASES)
def test_a_perfect_draft_model_never_misses_and_a_poor_one_changes_nothing(case, plain, drafting):
    expected = answers(plain, PROMPTS, **CASES[case])
    with drafting() as llm:
        assert answers(llm, PROMPTS, **CASES[case]) == expected
        assert 10 < llm.stats().accepted_tokens == llm.stats().draft_tokens
    with drafting(change=noise()) as llm:
        assert answers(llm, PROMPTS, **CASES[case]) == expected
        assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens


@pytest.mark.parametrize("name", ["qwen3_next", "gemma3"])
@pytest.mark.parametrize("budget", [7, 512])
def test_a_draft_model_with_state_or_windows_goes_back_too(name, budget, package, drafting):
    prompts, calls, guesses = [PROMPTS[0] * 3], count(), []

    def now_and_then_wrong(logits):
        (request,) = proposer(llm)._requests.values()
        guesses.extend((row.copy(), list(request.token_ids)) for row in logits)
        return logits + 99 * (np.arange(logits.shape[1]) == 7) * (next(calls) % 7 == 6)

    with LLM(package(name), threads=1) as llm:
        expected = answers(llm, prompts, max_tokens=90, **SAMPLED)
    options = {"main": package(name), "draft": package(name), "max_num_batched_tokens": budget}
    with drafting(change=now_and_then_wrong, **options) as llm:
        for _ in range(2):
            assert answers(llm, prompts, max_tokens=90, **SAMPLED) == expected
        assert 20 < llm.stats().accepted_tokens < llm.stats().draft_tokens
        for row, tokens in guesses[::5]:
            assert np.array_equal(row, llm.logits(tokens)[-1])


def test_its_cache_is_right_after_rejected_drafts(drafting):
    calls = []

    def every_fifth_is_wrong(logits):
        calls.append(logits.copy())
        return logits + 99 * (np.arange(logits.shape[1]) == 7) * (len(calls) % 5 == 0)

    with drafting(change=every_fifth_is_wrong) as llm:
        (result,) = llm.generate(PROMPTS[0], SamplingParams(max_tokens=60, **SAMPLED))
        assert llm.stats().accepted_tokens < llm.stats().draft_tokens
        calls.clear()
        prompt = PROMPTS[0] + result.token_ids
        (result,) = llm.generate(prompt, SamplingParams(max_tokens=3, **SAMPLED))
        assert np.array_equal(calls[0][0], llm.logits(prompt + result.token_ids[:1])[-1])


@pytest.mark.parametrize(("caching", "rows"), [(True, 2), (False, 66)])
def test_it_has_a_prefix_cache_when_the_main_model_has(caching, rows, drafting):
    with drafting(enable_prefix_caching=caching) as llm:
        answers(llm, [[5] * 65], **SAMPLED)
        executor, seen = llm._frontend.engine._draft.executor, []
        run = executor.run
        executor.run = lambda name, inputs: seen.append(inputs["token_ids"]) or run(name, inputs)
        answers(llm, [[5] * 65], **SAMPLED)
    assert len(seen[0]) == rows


def test_it_holds_when_tokens_and_blocks_are_short(plain, drafting):
    memory = 2 * 6 * plain._frontend.engine.executor.block_bytes
    with drafting(kv_cache_memory=memory, max_num_batched_tokens=7) as llm:
        assert answers(llm, PROMPTS, **SAMPLED) == answers(plain, PROMPTS, **SAMPLED)
        stats = llm.stats()
    assert stats.total_blocks == 6 and stats.preemptions
    assert 0 < stats.accepted_tokens == stats.draft_tokens


def test_a_busy_engine_leaves_it_idle_and_it_catches_up_for_the_last_request(plain, drafting):
    with drafting() as llm:
        answers(llm, PROMPTS[0], n=16, max_tokens=10, **SAMPLED)
        assert proposer(llm).runner.steps == 0
        params = [SamplingParams(max_tokens=n, **SAMPLED) for n in [10] * 15 + [50]]
        results = [each.generate([PROMPTS[0]] * 16, params) for each in (llm, plain)]
        assert results[0][-1].outputs == results[1][-1].outputs
        assert 10 < llm.stats().accepted_tokens == llm.stats().draft_tokens


def test_it_does_not_read_a_long_prompt_for_a_short_answer(drafting):
    with drafting() as llm:
        answers(llm, [[5] * 400], max_tokens=6, **SAMPLED)
        assert proposer(llm).runner.steps == 0


def test_drafts_all_but_stop_while_they_miss_and_come_back_when_they_would_hit(drafting):
    wrong = [99]
    with drafting(change=lambda logits: logits + wrong[0] * (np.arange(475) == 7)) as llm:
        engine, marks = llm._frontend.engine, []

        def step(step=engine.step):
            if engine.runner.steps in (50, 150):
                marks.append(proposer(llm).runner.steps)
                wrong[0] *= engine.runner.steps == 50
            step()

        engine.step = step
        answers(llm, [[9]], max_tokens=250, **CASES["greedy"])
        assert 0 < marks[1] - marks[0] < 25 and llm.stats().accepted_tokens > 30


@pytest.mark.parametrize("width", [470, 500])
def test_the_vocabularies_may_be_padded_differently(width, plain, drafting):
    def padded(logits):
        return np.pad(logits, ((0, 0), (0, 30)), constant_values=99)[:, :width]

    params = SAMPLED | {"logit_bias": FEW_TOKENS | {474: 1}}
    with drafting(change=padded) as llm:
        assert answers(llm, PROMPTS, **params) == answers(plain, PROMPTS, **params)
        assert llm.stats().accepted_tokens


def test_drafts_end_at_its_context_and_at_a_token_that_it_lacks(
    plain, drafting, tiny_package, tmp_path
):
    def shrink(manifest):
        manifest["model"] |= {"max_model_len": 20, "vocab_size": 470}

    with drafting(draft=altered(tiny_package, tmp_path / "short.pkg", shrink)) as llm:
        answers(llm, [[472]], **SAMPLED)
        assert proposer(llm).runner.steps == 0
        assert answers(llm, [[9]], **SAMPLED) == answers(plain, [[9]], **SAMPLED)
        assert 0 < llm.stats().accepted_tokens < 20


def test_a_nan_in_the_draft_model_costs_only_the_drafts(plain, drafting, caplog):
    with drafting(change=lambda logits: logits * np.nan) as llm:
        assert answers(llm, PROMPTS, **SAMPLED) == answers(plain, PROMPTS, **SAMPLED)
        assert proposer(llm).runner.steps == 1 and "not finite" in caplog.text


def test_an_abort_frees_its_blocks_and_closing_closes_it(drafting):
    closed = threading.Event()
    with drafting() as llm:
        stream = llm.stream([9], SamplingParams(max_tokens=500, **SAMPLED))
        while not llm.stats().drafts:
            next(stream)
        stream.close()
        executor = llm._frontend.engine._draft.executor
        close = executor.close
        executor.close = lambda: (close(), closed.set())
    assert closed.is_set()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(target="cuda"), "built for cuda"),
        (lambda manifest: manifest["model"].update(pooling={"task": "embed"}), "tasks are: embed"),
    ],
)
def test_a_package_that_cannot_draft_is_refused(change, message, tiny_package, tmp_path):
    draft = altered(tiny_package, tmp_path / "draft.pkg", change)
    with pytest.raises(OptionError, match=f"--speculative-config: .*draft.pkg.*{message}"):
        LLM(tiny_package, speculative_config=config(draft))


def test_a_target_that_cannot_copy_state_refuses_a_recurrent_one(
    tiny_package, package, monkeypatch
):
    monkeypatch.delattr(CpuExecutor, "can_copy_state")
    with pytest.raises(OptionError, match="cpu cannot copy recurrent state"):
        LLM(tiny_package, speculative_config=config(package("qwen3_next")))


def test_a_pinned_package_needs_a_pinned_draft_model(tiny_package, tmp_path):
    digest = Package.open(tiny_package).sha256
    with pytest.raises(PackageError, match=r"--speculative-config: cannot read .*absent"):
        LLM(tiny_package, speculative_config=config(tmp_path / "absent"))
    with pytest.raises(OptionError, match='pinned, so it needs "sha256"'):
        LLM(tiny_package, sha256=digest, speculative_config=config(tiny_package))
    with pytest.raises(PackageError, match="not the file that was pinned"):
        LLM(tiny_package, speculative_config=config(tiny_package, sha256="0" * 64))
    with LLM(
        tiny_package, sha256=digest, speculative_config=config(tiny_package, sha256=digest)
    ) as llm:
        assert llm._frontend.engine._draft.package.is_pinned


@pytest.mark.slow
def test_the_key_of_a_signed_package_checks_the_draft_model_too(tiny_package, tmp_path):
    from model_signing import signing

    from support.package_host import write_key_pair

    write_key_pair(private := tmp_path / "key", public := tmp_path / "key.pub")
    signer = signing.Config().use_elliptic_key_signer(private_key=private)
    signer.sign(tiny_package, signature := tmp_path / "main.sig")
    draft = altered(tiny_package, tmp_path / "draft.pkg", lambda each: each.update(producer="x"))
    trust = {"public_key": public, "signature": signature}
    with pytest.raises(PackageError, match=r"cannot read the signature .*draft\.pkg\.sig"):
        LLM(tiny_package, speculative_config=config(draft), **trust)
    with pytest.raises(PackageError, match="not the file that was pinned or signed"):
        LLM(tiny_package, speculative_config=config(draft, signature=signature), **trust)
    signer.sign(draft, tmp_path / "draft.pkg.sig")
    LLM(tiny_package, speculative_config=config(draft), **trust).close()


@pytest.mark.slow
def test_another_tokenizer_is_refused(tiny_package, package):
    with pytest.raises(OptionError, match=r"same tokenizer, and token \d+ is"):
        LLM(tiny_package, speculative_config=config(package("phi3")))


@pytest.mark.slow
def test_no_draft_crosses_the_length_at_which_longrope_switches(package, drafting):
    path, params = package("phi3"), {"seed": 0, "logprobs": 0, "logit_bias": {40: 30, 41: 27}}
    threshold = Package.open(path).manifest["model"]["long_context_after"]
    with LLM(path, threads=1) as llm, drafting(path, path) as guessing:
        proposer(guessing)._max_length = 512  # as for a draft model with no such switch
        for prompt in ([40] * (threshold - short) for short in range(1, 12)):
            assert answers(guessing, prompt, **params) == answers(llm, prompt, **params)
        assert guessing.stats().accepted_tokens


@pytest.mark.slow
def test_a_vision_model_has_drafts_for_text_and_none_for_images(package, drafting):
    from PIL import Image

    from support.pictures import user

    path, params = package("qwen3_vl"), SamplingParams(max_tokens=20, **SAMPLED)
    with LLM(path, threads=1) as llm, drafting(path, path) as guessing:
        for messages in (user(Image.new("RGB", (64, 64)), "What is it?"), user("Hello")):
            assert not guessing.stats().drafts
            assert (
                guessing.chat(messages, params)[0].outputs == llm.chat(messages, params)[0].outputs
            )
        assert guessing.stats().accepted_tokens


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
def test_the_server_keeps_a_private_copy_of_it(plain, tiny_package, tmp_path):
    (draft := tmp_path / "draft.pkg").write_bytes(tiny_package.read_bytes())
    main = altered(
        tiny_package, tmp_path / "main.pkg", lambda each: each.update(producer=" " * 20_000_000)
    )  # large enough for the drafts to pay
    fields = {"seed": 0, "max_tokens": 50, "logit_bias": FEW_TOKENS}
    with serving(main, "--speculative-config", json.dumps(config(str(draft)))) as server:
        draft.write_bytes(b"")
        text = server.client.completions.create(model="", prompt="a", **fields).choices[0].text
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 10
    assert text == plain.generate("a", SamplingParams(**fields))[0].text
