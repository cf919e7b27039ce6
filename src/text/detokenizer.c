#include "text/tokenizer.h"

static const char REPLACEMENT[] = "\xEF\xBF\xBD";

// The length of the character that starts with `lead`, or 0 when none does.
static int character_size(uint8_t lead) {
    if (lead < 0xC2)
        return lead < 0x80;
    if (lead < 0xF0)
        return lead < 0xE0 ? 2 : 3;
    return lead < 0xF5 ? 4 : 0;
}

// The second byte's range rules out overlong forms, surrogates, and anything past U+10FFFF.
static bool continues(const struct detokenizer *stream, uint8_t byte) {
    uint8_t lead = stream->pending_size == 1 ? stream->pending[0] : 0;
    int lowest = lead == 0xE0 ? 0xA0 : 0x80, highest = lead == 0xED ? 0x9F : 0xBF;
    return byte >= (lead == 0xF0 ? 0x90 : lowest) && byte <= (lead == 0xF4 ? 0x8F : highest);
}

void detokenizer_finish(struct detokenizer *stream, struct buffer *out) {
    if (stream->pending_size)
        buffer_append_string(out, REPLACEMENT);
    stream->pending_size = 0;
}

static void push_byte(struct detokenizer *stream, uint8_t byte, struct buffer *out) {
    if (!continues(stream, byte))
        detokenizer_finish(stream, out);
    stream->pending[stream->pending_size++] = byte;
    int size = character_size(stream->pending[0]);
    if (size == 0) {
        detokenizer_finish(stream, out);
    } else if (size == stream->pending_size) {
        buffer_append(out, stream->pending, (size_t)size);
        stream->pending_size = 0;
    }
}

void detokenizer_push(struct detokenizer *stream, int32_t id, struct buffer *out) {
    if (stream->skip_special && tokenizer_is_special(stream->tokenizer, id))
        return;
    size_t size;
    const char *bytes = tokenizer_bytes(stream->tokenizer, id, &size);
    for (size_t i = 0; i < size; i++)
        push_byte(stream, (uint8_t)bytes[i], out);
}
