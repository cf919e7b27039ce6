#include "cli/message.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool message_check_source(const char *source) {
    if (strstr(source, "://") || strncmp(source, "data:", 5) == 0)
        return true;
    struct stat info;
    if (stat(source, &info) != 0 || access(source, R_OK) != 0)
        return console_fail_errno("%s", source);
    return !S_ISDIR(info.st_mode) || console_fail("%s is a folder; name the files in it", source);
}

json_t *message_reference(const char *source) {
    json_t *reference = json_string(source);
    char path[PATH_MAX], url[sizeof "file://" + 3 * (size_t)PATH_MAX] = "file://";
    if (reference || !realpath(source, path))
        return reference;
    size_t size = strlen(url);
    for (const unsigned char *c = (const unsigned char *)path; *c; c++)
        size += (size_t)snprintf(url + size, sizeof url - size,
                                 isalnum(*c) || strchr("/.-_", *c) ? "%c" : "%%%02X", *c);
    return json_string(url);
}

json_t *message_label(const char *text) {
    json_t *label = json_string(text);
    char *ascii = label ? NULL : strdup(text);
    if (!ascii)
        return label;
    for (char *c = ascii; *c; c++)
        if (!isascii((unsigned char)*c))
            *c = '?';
    label = json_string(ascii);
    free(ascii);
    return label;
}

json_t *message_text(const char *what, const char *text, size_t size) {
    json_t *string = json_stringn(text, size);
    if (!string)
        console_fail("%s is not UTF-8 text", what);
    return string;
}

bool message_attach(json_t *parts, struct attachment attachment) {
    if (!message_check_source(attachment.source))
        return false;
    json_t *reference = message_reference(attachment.source);
    if (!reference)
        return console_fail("%s is not UTF-8 text", attachment.source);
    json_t *part = json_pack("{ss so}", "type", attachment.kind, attachment.kind, reference);
    return json_array_append_new(parts, part) == 0 || console_fail_memory();
}

json_t *message_from_user(const json_t *parts, json_t *text) {
    json_t *content = json_deep_copy(parts);
    if (text && json_array_append_new(content, json_pack("{ss sO}", "type", "text", "text", text)) != 0) {
        json_decref(content);
        content = NULL;
    }
    json_t *message = json_pack("{ss so}", "role", "user", "content", content);
    if (!message)
        console_fail_memory();
    return message;
}

bool conversation_check_operands(const struct call *call) {
    if (call->operand_count > 1)
        return console_fail("there is more than one prompt (\"%s\", \"%s\"): put it in quotes, and give each "
                            "picture its own -i",
                            call->operands[0], call->operands[1]);
    const char *prompt = call->operands[0];
    struct stat info;
    if (prompt && strchr(prompt, '.') && stat(prompt, &info) == 0 && S_ISREG(info.st_mode))
        return console_fail("%s is a file, not a prompt: attach it with -i or --video, or pipe its text in",
                            prompt);
    return true;
}

static bool add_system_message(json_t *messages, const char *system) {
    json_t *text = message_text("--system", system, strlen(system));
    if (!text)
        return false;
    json_t *message = json_pack("{ss so}", "role", "system", "content", text);
    return json_array_append_new(messages, message) == 0 || console_fail_memory();
}

bool conversation_start(struct conversation *conversation, const struct call *call, const char *prompt) {
    *conversation = (struct conversation){.messages = json_array(), .parts = json_array()};
    if (!conversation->messages || !conversation->parts)
        return console_fail_memory();
    if (call->system && !add_system_message(conversation->messages, call->system))
        return false;
    for (int i = 0; i < call->attachment_count; i++)
        if (!message_attach(conversation->parts, call->attachments[i]))
            return false;
    if (prompt)
        conversation->text = message_text("the prompt", prompt, strlen(prompt));
    return !prompt || conversation->text;
}

void conversation_free(struct conversation *conversation) {
    json_decref(conversation->messages);
    json_decref(conversation->parts);
    json_decref(conversation->text);
}

char *conversation_request(const struct conversation *conversation, bool stream) {
    json_t *turn = message_from_user(conversation->parts, conversation->text);
    if (!turn)
        return NULL;
    json_t *messages = json_copy(conversation->messages);
    bool added = json_array_append_new(messages, turn) == 0;
    json_t *request = json_pack("{so sb}", "messages", messages, "stream", stream);
    char *text = added ? json_dumps(request, JSON_COMPACT) : NULL;
    json_decref(request);
    if (!text)
        console_fail_memory();
    return text;
}
