"""A small byte-level BPE tokenizer with Qwen's added tokens, and a ChatML template for it."""

from support.program import Json

WORDS = (  # noqa: SIM905
    "the and of in is a to it on with this that what picture image video user assistant system seconds "
    "describe colour red green blue light from are was"
).split()
MARKERS = (  # noqa: SIM905
    "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start quad_end "
    "vision_start vision_end vision_pad image_pad video_pad"
).split()
SPECIAL_TOKENS = [f"<|{marker}|>" for marker in MARKERS]
PLAIN_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

CHAT_TEMPLATE = r"""
{%- for turn in messages %}
    {{- '<|im_start|>' + turn.role + '\n' }}
    {%- if turn.content is string %}
        {{- turn.content }}
    {%- else %}
        {%- for part in turn.content %}
            {%- if part.type == 'text' %}
                {{- part.text }}
            {%- else %}
                {%- set pad = '<|video_pad|>' if 'video' in part.type else '<|image_pad|>' %}
                {{- '<|vision_start|>' + pad + '<|vision_end|>' }}
            {%- endif %}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
""".strip()


def byte_alphabet() -> list[str]:
    """The character that stands for each byte: itself where it prints, else the next from U+0100."""
    stand_ins = map(chr, range(256, 512))
    return [c if c.isprintable() and c != " " else next(stand_ins) for c in map(chr, range(256))]


def word_merges() -> list[tuple[str, str]]:
    """Merges that build each word from the left, after a space and alone."""
    words = [byte_alphabet()[ord(" ")] + word for word in WORDS] + WORDS
    return list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))


MERGES = word_merges()
# Byte b has id b; merged and then added tokens follow.
TOKENS = [*byte_alphabet(), *map("".join, MERGES), *SPECIAL_TOKENS, *PLAIN_TOKENS]
TOKEN_IDS = {token: index for index, token in enumerate(TOKENS)}
# As in the published models, the embedding has rows past the last token.
EMBEDDING_ROWS = len(TOKENS) + 21


def added_tokens() -> dict[int, Json]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        TOKEN_IDS[token]: {"content": token, **flags, "special": token in SPECIAL_TOKENS}
        for token in SPECIAL_TOKENS + PLAIN_TOKENS
    }


def tokenizer_json() -> Json:
    added = added_tokens()
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": SPLIT_PATTERN}, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": index, **token} for index, token in added.items()],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for token, index in TOKEN_IDS.items() if index not in added},
            "merges": [list(pair) for pair in MERGES],
        },
    }
