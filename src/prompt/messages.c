#include "prompt/messages.h"

#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "prompt/load.h"
#include "prompt/repeats.h"

// ms-swift's stand-ins, in text, for the media beside the messages.
static const char MARKERS[MEDIA_KINDS][sizeof "<image>"] = {"<image>", "<video>"};
enum {
    MARKER_BYTES = sizeof MARKERS[0] - 1
};

struct reader {
    struct items *items;
    struct side_media sides[MEDIA_KINDS];
    size_t used[MEDIA_KINDS];   // of the sides' entries
    bool unmarked[MEDIA_KINDS]; // no text has a marker, so the entries open the first user message
};

bool side_media_read(struct side_media *side, const json_t *request, enum media_kind kind,
                     struct error *err) {
    const char *singular = media_kind_name(kind), *plural = kind == MEDIA_IMAGE ? "images" : "videos";
    const json_t *one = json_member(request, singular), *many = json_member(request, plural);
    if (one && many)
        return fail(err, ERROR_INVALID, "give \"%s\" or \"%s\", not both", singular, plural);
    *side = (struct side_media){.key = one ? singular : plural, .value = one ? one : many};
    side->is_list = json_is_array(side->value) && !(one && kind == MEDIA_VIDEO); // else its frames
    side->count = side->is_list ? json_array_size(side->value) : side->value != NULL;
    return true;
}

bool side_media_load(const struct side_media *side, size_t index, struct items *items, enum media_kind kind,
                     struct error *err) {
    if (!side->is_list)
        return load_media(items, kind, side->value, side->key, err);
    char field[FIELD_BYTES];
    snprintf(field, sizeof field, "%s[%zu]", side->key, index);
    return load_media(items, kind, json_array_get(side->value, index), field, err);
}

// The text of a text part, which may be a bare string or lack its type; otherwise NULL.
static const json_t *text_of_part(const json_t *part) {
    const json_t *type = json_member(part, "type");
    const json_t *text = json_is_object(part) ? json_member(part, "text") : part;
    return json_is_string(text) && (!type || json_string_is(type, "text")) ? text : NULL;
}

// The kind of a media part, by its type or else by its members; otherwise MEDIA_KINDS.
static enum media_kind kind_of_part(const json_t *part) {
    static const char *const names[MEDIA_KINDS][2] = {{"image", "image_url"}, {"video", "video_url"}};
    const json_t *type = json_member(part, "type");
    for (enum media_kind kind = 0; kind < MEDIA_KINDS; kind++)
        for (int i = 0; i < 2; i++)
            if (type ? json_string_is(type, names[kind][i]) : json_member(part, names[kind][i]) != NULL)
                return kind;
    return MEDIA_KINDS;
}

// The next marker from `text` that stands for side media, or `end`.
static const char *find_marker(const struct reader *reader, const char *text, const char *end,
                               enum media_kind *kind) {
    for (; end - text >= MARKER_BYTES; text++)
        for (*kind = 0; *text == '<' && *kind < MEDIA_KINDS; ++*kind)
            if (reader->sides[*kind].count && memcmp(text, MARKERS[*kind], MARKER_BYTES) == 0)
                return text;
    return end;
}

static void count_markers(const struct reader *reader, const json_t *string, size_t counts[MEDIA_KINDS]) {
    if (!json_is_string(string))
        return;
    const char *text = json_string_value(string), *end = text + json_string_length(string);
    for (enum media_kind kind = 0; (text = find_marker(reader, text, end, &kind)) != end;
         text += MARKER_BYTES)
        counts[kind]++;
}

static bool match_markers(struct reader *reader, const json_t *messages, struct error *err) {
    size_t counts[MEDIA_KINDS] = {};
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *content = json_member(json_array_get(messages, i), "content");
        count_markers(reader, content, counts);
        for (size_t j = 0; j < json_array_size(content); j++)
            count_markers(reader, text_of_part(json_array_get(content, j)), counts);
    }
    for (enum media_kind kind = 0; kind < MEDIA_KINDS; kind++) {
        const struct side_media *side = &reader->sides[kind];
        if (counts[kind] && counts[kind] != side->count)
            return fail(err, ERROR_INVALID, "%s: it gives %zu, but the messages hold %zu %s markers",
                        side->key, side->count, counts[kind], MARKERS[kind]);
        reader->unmarked[kind] = side->count && !counts[kind];
    }
    return true;
}

// Appends a part for each item from `first` on.
static bool add_placeholders(const struct reader *reader, enum media_kind kind, int first, json_t *parts,
                             struct error *err) {
    for (int i = first; i < items_count(reader->items, kind); i++)
        if (json_array_append_new(parts, json_pack("{ss}", "type", media_kind_name(kind))) != 0)
            return fail_memory(err);
    return true;
}

static bool add_side_entry(struct reader *reader, enum media_kind kind, json_t *parts, struct error *err) {
    int first = items_count(reader->items, kind);
    return side_media_load(&reader->sides[kind], reader->used[kind]++, reader->items, kind, err) &&
           add_placeholders(reader, kind, first, parts, err);
}

// Videos go before images, as in ms-swift.
static bool add_unmarked(struct reader *reader, json_t *parts, struct error *err) {
    for (int kind = MEDIA_KINDS - 1; kind >= 0; kind--)
        while (reader->unmarked[kind] && reader->used[kind] < reader->sides[kind].count)
            if (!add_side_entry(reader, (enum media_kind)kind, parts, err))
                return false;
    return true;
}

static bool add_text(struct reader *reader, const json_t *string, json_t *parts, struct error *err) {
    const char *text = json_string_value(string), *end = text + json_string_length(string);
    for (;;) {
        enum media_kind kind = MEDIA_IMAGE;
        const char *marker = find_marker(reader, text, end, &kind);
        json_t *part = json_pack("{ssss%}", "type", "text", "text", text, (size_t)(marker - text));
        if (json_array_append_new(parts, part) != 0)
            return fail_memory(err);
        if (marker == end)
            return true;
        if (!add_side_entry(reader, kind, parts, err))
            return false;
        text = marker + MARKER_BYTES;
    }
}

static bool add_part(struct reader *reader, const json_t *part, const char *field, json_t *parts,
                     struct error *err) {
    enum media_kind kind = kind_of_part(part);
    if (kind != MEDIA_KINDS) {
        int first = items_count(reader->items, kind);
        return repeats_load(reader->items->context->repeats, reader->items, kind, part, field, err) &&
               add_placeholders(reader, kind, first, parts, err);
    }
    const json_t *text = text_of_part(part), *type = json_member(part, "type");
    if (!text && json_is_string(type) && !json_string_is(type, "text"))
        return fail(err, ERROR_UNSUPPORTED,
                    "%s: unknown type \"%s\"; the types are text, image_url, video_url, image and video",
                    field, json_string_value(type));
    if (!text)
        return fail(err, ERROR_INVALID, "%s: expected a part such as {\"type\": \"text\", \"text\": \"...\"}",
                    field);
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach((json_t *)part, key, value) {
        if (!json_is_null(value) && value != text && !part_ignores_member(key))
            return fail(err, ERROR_INVALID, "%s: a text part has no \"%s\"", field, key);
    }
    return add_text(reader, text, parts, err);
}

static bool add_content(struct reader *reader, const json_t *content, size_t index, json_t *parts,
                        struct error *err) {
    if (json_is_string(content))
        return add_text(reader, content, parts, err);
    if (content && !json_is_array(content))
        return fail(err, ERROR_INVALID, "messages[%zu].content: expected a string or an array of parts",
                    index);
    for (size_t i = 0; i < json_array_size(content); i++) {
        char field[FIELD_BYTES];
        snprintf(field, sizeof field, "messages[%zu].content[%zu]", index, i);
        if (!add_part(reader, json_array_get(content, i), field, parts, err))
            return false;
    }
    return true;
}

// Templates of text-only models read strings. vLLM too puts a line break between parts.
static json_t *join_text(const json_t *parts) {
    struct buffer text = {};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *piece = text_of_part(json_array_get(parts, i));
        buffer_append_string(&text, i ? "\n" : "");
        buffer_append(&text, json_string_value(piece), json_string_length(piece));
    }
    json_t *joined = text.failed ? NULL : json_stringn_nocheck(buffer_string(&text), text.size);
    buffer_free(&text);
    return joined;
}

static bool read_content(struct reader *reader, json_t *message, size_t index, struct error *err) {
    const json_t *role = json_member(message, "role"), *content = json_member(message, "content");
    // A tool may have returned nothing, and an assistant may only have called one.
    bool may_be_null = json_string_is(role, "tool") && json_object_get(message, "content");
    if (!content && !may_be_null && !json_string_is(role, "assistant"))
        return fail(err, ERROR_INVALID, "messages[%zu]: \"content\" is missing or null", index);
    json_t *parts = json_array();
    if (!parts)
        return fail_memory(err);
    bool ok = (!json_string_is(role, "user") || add_unmarked(reader, parts, err)) &&
              add_content(reader, content, index, parts, err);
    if (ok) {
        // Templates test a content's truth, so one that came as a string or as null stays a string.
        bool is_plain = !json_is_array(content) && json_array_size(parts) == json_is_string(content);
        bool as_string = is_plain || !reader->items->context->config->has_tower;
        ok =
            json_object_set_new(message, "content", as_string ? join_text(parts) : json_incref(parts)) == 0 ||
            fail_memory(err);
    }
    json_decref(parts);
    return ok;
}

static bool read_role(json_t *message, size_t index, struct error *err) {
    const json_t *role = json_member(message, "role");
    if (json_string_is(role, "developer"))
        return json_object_set_new(message, "role", json_string("system")) == 0 || fail_memory(err);
    if (json_string_is(role, "system") || json_string_is(role, "user") || json_string_is(role, "assistant") ||
        json_string_is(role, "tool"))
        return true;
    return fail(err, ERROR_INVALID,
                "messages[%zu].role: expected system, developer, user, assistant or tool%s%s", index,
                json_is_string(role) ? ", not " : "", json_is_string(role) ? json_string_value(role) : "");
}

// OpenAI sends arguments as JSON in a string, and templates read them as an object.
static bool parse_arguments(json_t *call, struct error *err) {
    json_t *function = json_member(call, "function") ? json_member(call, "function") : call;
    if (!json_is_string(json_member(function, "name")))
        return fail(err, ERROR_INVALID, "expected {\"function\": {\"name\": ..., \"arguments\": ...}}");
    const json_t *arguments = json_member(function, "arguments");
    if (arguments && !json_is_string(arguments))
        return true;
    json_error_t cause = {.text = "out of memory"};
    size_t size = json_string_length(arguments);
    json_t *parsed =
        size ? json_loadb(json_string_value(arguments), size, JSON_DECODE_ANY | JSON_ALLOW_NUL, &cause)
             : json_object();
    if (!parsed)
        return fail(err, ERROR_INVALID, "the arguments are not JSON: %s", cause.text);
    return json_object_set_new(function, "arguments", parsed) == 0 || fail_memory(err);
}

static bool read_tool_calls(json_t *message, size_t index, struct error *err) {
    const json_t *given = json_member(message, "tool_calls");
    if (given && !json_is_array(given))
        return fail(err, ERROR_INVALID, "messages[%zu].tool_calls: expected an array", index);
    if (json_array_size(given) == 0) {
        json_object_del(message, "tool_calls"); // some templates ask only whether it is there
        return true;
    }
    json_t *calls = json_deep_copy(given);
    if (json_object_set_new(message, "tool_calls", calls) != 0)
        return fail_memory(err);
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (!parse_arguments(json_array_get(calls, i), err))
            return fail_within(err, "messages[%zu].tool_calls[%zu]", index, i);
    return true;
}

// Rewrites a shallow copy of the request's message.
static bool read_message(struct reader *reader, json_t *message, size_t index, struct error *err) {
    // Other APIs put these in a message, where no template would look.
    static const char *const unread[] = {"image", "images", "video", "videos", "audio", "function_call"};
    for (size_t i = 0; i < COUNT_OF(unread); i++)
        if (json_member(message, unread[i]))
            return fail(
                err, ERROR_UNSUPPORTED,
                "messages[%zu].%s: not supported; media go in \"content\" and calls in \"tool_calls\"", index,
                unread[i]);
    json_t *reasoning = json_member(message, "reasoning");
    if (reasoning && !json_member(message, "reasoning_content") &&
        json_object_set(message, "reasoning_content", reasoning) != 0)
        return fail_memory(err);
    return read_role(message, index, err) && read_tool_calls(message, index, err) &&
           read_content(reader, message, index, err);
}

static bool read_messages(struct reader *reader, const json_t *request, json_t *messages, struct error *err) {
    const json_t *given = json_member(request, "messages");
    if (json_array_size(given) == 0)
        return fail(err, ERROR_INVALID, "messages: expected an array of at least one message");
    if (json_array_size(given) > PROMPT_MAX_MESSAGES)
        return fail(err, ERROR_INVALID, "messages: %zu are more than the limit of %d", json_array_size(given),
                    PROMPT_MAX_MESSAGES);
    for (enum media_kind kind = 0; kind < MEDIA_KINDS; kind++)
        if (!side_media_read(&reader->sides[kind], request, kind, err))
            return false;
    if (!match_markers(reader, given, err))
        return false;

    for (size_t i = 0; i < json_array_size(given); i++) {
        if (!json_is_object(json_array_get(given, i)))
            return fail(err, ERROR_INVALID, "messages[%zu]: expected an object with a role and a content", i);
        json_t *message = json_copy(json_array_get(given, i));
        if (json_array_append_new(messages, message) != 0)
            return fail_memory(err);
        if (!read_message(reader, message, i, err))
            return false;
    }
    for (enum media_kind kind = 0; kind < MEDIA_KINDS; kind++)
        if (reader->used[kind] < reader->sides[kind].count)
            return fail(err, ERROR_INVALID,
                        "%s: the messages have no %s marker, and no user message to take them",
                        reader->sides[kind].key, MARKERS[kind]);
    return true;
}

json_t *messages_read(const json_t *request, struct items *items, struct error *err) {
    struct reader reader = {.items = items};
    json_t *messages = json_array();
    if (messages ? read_messages(&reader, request, messages, err) : fail_memory(err))
        return messages;
    json_decref(messages);
    return NULL;
}
