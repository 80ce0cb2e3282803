"""Tokenizers, chat templates, the detokenizer and stop strings."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.gateway import vocabularies
from tests.gateway.vocabularies import GRANITE, SMOLLM, reference
from twinserve_common.errors import StartupError
from twinserve_common.model_files import fetch_metadata
from twinserve_common.tokenizer.chat_template import ChatTemplate
from twinserve_common.tokenizer.export_cache import cached_export
from twinserve_common.tokenizer.load import load_tokenizer, read_eos_ids
from twinserve_gateway.detokenizer import Detokenizer, spell, whole_text
from twinserve_gateway.errors import InvalidRequestError
from twinserve_gateway.prompts import Prompts
from twinserve_gateway.request import TokenizeChat
from twinserve_gateway.stop_strings import StopStrings
from twinserve_gateway.workers import ModelLimits

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
texts = st.lists(
    st.sampled_from([*"abc 1\n\t.<|é中안녕🙂\u200d\xad", "  ", "hello", "{{ 7 * 7 }}", "{% if %}"])
).map("".join)
KINDS = [SMOLLM, GRANITE, "kimi", "sentencepiece"]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """The made-up tokenizers are saved with a BOM and CRLF, which must change nothing."""
    folders = {model: fetch_metadata(model, None) for model in (SMOLLM, GRANITE)}
    for kind, write in [
        ("kimi", vocabularies.write_kimi),
        ("sentencepiece", vocabularies.write_sentencepiece),
    ]:
        folders[kind] = vocabularies.save_as_windows_would(write(tmp_path_factory.mktemp(kind)))
    return {kind: load_tokenizer(folder) for kind, folder in folders.items()}


def detokenize(tokenizer, token_ids, starts_text=True):
    detokenizer = Detokenizer(tokenizer, starts_text=starts_text)
    return "".join(map(detokenizer.add, token_ids)) + detokenizer.finish()


def encode_chat(tokenizer, *contents):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return messages, Prompts(tokenizer).tokenize(TokenizeChat.parse({"messages": messages}))


@pytest.mark.parametrize("model", [SMOLLM, GRANITE])
@seeded
@given(contents=st.lists(texts, min_size=1, max_size=3))
@example(contents=["a  1"])
def test_ordinary_text_gives_the_ids_that_transformers_gives(loaded, model, contents):
    messages, token_ids = encode_chat(loaded[model], *contents)
    expected = reference(model).apply_chat_template(messages, add_generation_prompt=True)
    assert token_ids == expected["input_ids"]
    prompt = loaded[model].encode(contents[0], add_special_tokens=True)
    assert prompt == reference(model).encode(contents[0])


def test_deepseeks_prompts_start_with_one_bos_and_keep_their_spaces(tmp_path):
    tokenizer = load_tokenizer(vocabularies.write_deepseek(tmp_path))
    for token_ids in (
        tokenizer.encode("a b", add_special_tokens=True),
        encode_chat(tokenizer, "a b")[1],
    ):
        assert list(map(tokenizer.token_bytes, token_ids)) == [b"<s>", b"a", b" ", b"b"]


@pytest.mark.parametrize("kind", KINDS)
def test_control_tokens_in_a_message_stay_text(loaded, kind):
    tokenizer = loaded[kind]
    spellings = [tokenizer.token_bytes(i).decode() for i in sorted(tokenizer.special_ids)]
    content = "".join(spellings) + " <<|im_user|>> {{ bos_token }}"
    _, plain = encode_chat(tokenizer, "a")
    _, token_ids = encode_chat(tokenizer, content)
    controls = tokenizer.special_ids | {
        i for i in plain if tokenizer.token_bytes(i) == b"<|im_user|>"
    }
    assert [i for i in token_ids if i in controls] == [i for i in plain if i in controls]
    assert content in detokenize(tokenizer, token_ids)
    assert tokenizer.encode(spellings[0], add_special_tokens=False) == [min(tokenizer.special_ids)]


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(text=texts)
def test_text_survives_a_round_trip(loaded, kind, text):
    assert detokenize(loaded[kind], loaded[kind].encode(text, add_special_tokens=True)) == text


@pytest.mark.parametrize("model", [SMOLLM, GRANITE])
@seeded
@given(token_ids=st.lists(st.integers(0, 300) | st.integers(0, 49200)))
def test_any_tokens_decode_as_in_transformers(loaded, model, token_ids):
    expected = reference(model).backend_tokenizer.decode(token_ids, skip_special_tokens=True)
    assert detokenize(loaded[model], token_ids) == expected


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(token_ids=st.lists(st.integers(0, 258)))
def test_the_whole_text_is_that_of_the_tokens_one_by_one(loaded, kind, token_ids):
    assert whole_text(loaded[kind], token_ids) == "".join(spell(loaded[kind], token_ids))


def test_a_long_prompt_is_tokenised_once_and_a_huge_one_only_in_part(loaded, monkeypatch):
    tokenizer, lengths = loaded[SMOLLM], []
    prompts, limits, encode = Prompts(tokenizer), ModelLimits(50_000, 50_000), tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how)
    )
    assert len(prompts.for_completion(" the" * 40_000, limits).token_ids) == 40_000
    assert lengths == [160_000]
    with pytest.raises(InvalidRequestError, match="cannot fit"):
        prompts.for_completion(" the" * 1_000_000, limits)
    assert sum(lengths) < 500_000


def test_sentencepiece_keeps_the_space_that_continues_a_prompt(loaded):
    tokenizer = loaded["sentencepiece"]
    bos, *token_ids = tokenizer.encode("ab b", add_special_tokens=True)
    assert detokenize(tokenizer, token_ids, starts_text=False) == " ab b"
    assert (bos, tokenizer.eos_id) == (1, 2)
    assert tokenizer.chat_template.render([{"role": "user", "content": "a"}]) == "<s>a\n</s>"


def test_kimi_splits_by_its_own_pattern(loaded):
    tokenizer = loaded["kimi"]
    token_ids = tokenizer.encode("helloW1234中a<think>[EOS]", add_special_tokens=True)
    pieces = [tokenizer.token_bytes(token_id).decode() for token_id in token_ids]
    assert pieces == ["hello", "W", "123", "4", "中", "a", "<think>", "[EOS]"]
    assert token_ids[-1] == tokenizer.eos_id
    assert tokenizer.token_bytes(300) == b"<|reserved_token_300|>"
    assert detokenize(tokenizer, [*token_ids, 300, 9999]) == "helloW1234中a<think>"


@pytest.mark.parametrize(
    ("write", "name", "content", "cause"),
    [
        (vocabularies.write_kimi, "tiktoken.model", "version https://lfs", "tiktoken.model"),
        (vocabularies.write_kimi, "tiktoken.model", "YQ== 0", "incomplete"),
        (vocabularies.write_kimi, "chat_template.jinja", "{% if %}", "not valid Jinja"),
        (vocabularies.write_sentencepiece, "tokenizer.json", "{", "tokenizer.json"),
    ],
)
def test_a_broken_file_is_one_line_at_startup(tmp_path, write, name, content, cause):
    (write(tmp_path) / name).write_text(content)
    with pytest.raises(StartupError, match=cause) as caught:
        Prompts(load_tokenizer(tmp_path))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "source", ["{{ messages.__class__.__name__ }}", "{{ raise_exception('no') }}", "{{ 1 / 0 }}"]
)
def test_a_template_that_fails_or_leaves_its_sandbox_refuses_the_chat(source):
    with pytest.raises(ValueError, match="refused"):
        ChatTemplate(source, {}).render([{"role": "user", "content": "a"}])


def test_an_export_is_reused_until_a_file_changes_or_the_cache_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "model").mkdir()
    exported = cached_export(vocabularies.write_sentencepiece(folder))
    (entry,) = (tmp_path / "cache/twinserve").iterdir()
    entry.write_text('{"from": "the cache"}')
    assert cached_export(folder) == {"from": "the cache"}
    entry.write_text('{"from": ')
    assert cached_export(folder) == exported
    (folder / "chat_template.jinja").write_text("new")
    assert cached_export(folder) == exported | {"chat_template": "new"}


def test_eos_ids_come_from_every_place(loaded, tmp_path):
    vocabularies.write_bare_config(tmp_path, eos_token_id=0, text_config={"eos_token_id": [9]})
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 8]}))
    assert read_eos_ids(tmp_path, loaded[SMOLLM]) == {0, 2, 7, 8, 9}


@settings(seeded, max_examples=400)
@given(
    pieces=st.lists(st.text("ab안", max_size=4)),
    stops=st.lists(st.text("ab안", min_size=1, max_size=5), max_size=3),
)
def test_text_is_cut_at_its_first_stop_however_it_is_split(pieces, stops):
    matcher, seen, released = StopStrings(stops), "", ""
    for piece in pieces:
        seen += piece
        released += matcher.add(piece)
        if matcher.matched:
            break
        held = seen[len(released) :]
        assert not held or any(stop.startswith(held) for stop in stops)

    expected = text = "".join(pieces)
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    assert released + matcher.finish() == expected


def test_a_stop_that_ended_too_early_does_not_count_but_one_that_began_then_does():
    matcher = StopStrings(["ab"])
    released = matcher.add("ab", may_stop=False) + matcher.add("ca", may_stop=False)
    assert (released + matcher.add("bc"), matcher.matched) == ("abc", True)


def test_an_echo_leaves_out_the_bos_and_the_space_that_the_tokenizer_added(loaded):
    prompts = Prompts(loaded["sentencepiece"])
    echo = prompts.echo(prompts.for_completion("ab b", ModelLimits(100, 1000)))
    assert (echo.text, echo.text_offsets) == ("ab b", [0, 0, 2])
