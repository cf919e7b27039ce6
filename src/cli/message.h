// Builds chat messages from what the user typed. Functions that fail have printed why.
#pragma once

#include "cli/call.h"

// Checks that a local file can be read; a URL passes.
bool message_check_source(const char *source);
// How a request names the source: as it is, or by a file: URL when JSON cannot hold its name.
json_t *message_reference(const char *source);
// Any bytes as a JSON string, for reports. Text that is not UTF-8 has '?' for all but its ASCII.
json_t *message_label(const char *text);
// `what` names the text in the error for one that is not UTF-8.
json_t *message_text(const char *what, const char *text, size_t size);

// Checks the file and appends its content part.
bool message_attach(json_t *parts, struct attachment attachment);
// A user message of `parts` and then `text`, which may be NULL. Both are borrowed.
json_t *message_from_user(const json_t *parts, json_t *text);

// Messages so far, and the user's turn that is being put together.
struct conversation {
    json_t *messages; // at first only the system message, if any
    json_t *parts;    // the turn's attachments
    json_t *text;     // its text, or NULL
};

// Whether the operands are at most one prompt.
bool conversation_check_operands(const struct call *call);
// `prompt` may be NULL. Free `conversation` even on failure.
bool conversation_start(struct conversation *conversation, const struct call *call, const char *prompt);
void conversation_free(struct conversation *conversation);
// The text of a request for the messages and the turn, from malloc.
char *conversation_request(const struct conversation *conversation, bool stream);
