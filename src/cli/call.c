#include "cli/call.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum flag_action {
    SET_STRING, // the member at `offset`
    SET_TRUE,
    ATTACH,
};

enum {
    FOR_ALL = FOR_RUN | FOR_BATCH | FOR_INSPECT,
    MAX_FLAG_BYTES = 64,
};

// The formatter would give each member of a row its own line.
// clang-format off
static const struct flag {
    qvl_option_info info;
    int commands;
    enum flag_action action;
    size_t offset;
} FLAGS[] = {
    {{"image", "FILE", "a picture, PDF or TIFF, or its URL; repeat for several"},
     FOR_RUN | FOR_INSPECT, ATTACH, 0},
    {{"video", "FILE", "a video, or its URL; repeat for several"},
     FOR_RUN | FOR_INSPECT, ATTACH, 0},
    {{"prompt", "TEXT", "ask this about each image, video or page of the FILEs"},
     FOR_BATCH, SET_STRING, offsetof(struct call, prompt)},
    {{"system", "TEXT", "a system message"},
     FOR_ALL, SET_STRING, offsetof(struct call, system)},
    {{"output", "FILE", "write the replies here, with what --resume needs in FILE.resume"},
     FOR_BATCH, SET_STRING, offsetof(struct call, output)},
    {{"resume", NULL, "keep the replies in --output, retry its failures and carry on"},
     FOR_BATCH, SET_TRUE, offsetof(struct call, resume)},
    {{"json", NULL, "print JSON"},
     FOR_INSPECT, SET_TRUE, offsetof(struct call, json)},
    {{"adapter", "DIR", "a PEFT LoRA folder, or its Hugging Face id"},
     FOR_MERGE, SET_STRING, offsetof(struct call, adapter)},
    {{"out", "DIR", "the folder to write, which must be new or empty"},
     FOR_MERGE, SET_STRING, offsetof(struct call, out)},
    {{"help", NULL, "show this help"},
     FOR_ALL | FOR_MERGE, SET_TRUE, offsetof(struct call, help)},
};
// clang-format on

static const struct {
    const char *brief, *name;
} BRIEF_FLAGS[] = {
    {"-m", "model"},
    {"-i", "image"},
    {"-o", "output"},
    {"-h", "help"},
    {"-tp", "tensor_parallel_size"},
    {"-dp", "data_parallel_size"},
    {"-pp", "pipeline_parallel_size"},
};

// "--max-tokens" for "max_tokens".
static void spell_flag(char flag[MAX_FLAG_BYTES], const char *name) {
    snprintf(flag, MAX_FLAG_BYTES, "--%s", name);
    for (char *c = flag; *c; c++)
        if (*c == '_')
            *c = '-';
}

static void print_flag(const qvl_option_info *info) {
    char brief[8] = "", flag[MAX_FLAG_BYTES], usage[2 * MAX_FLAG_BYTES];
    for (size_t i = 0; i < COUNT_OF(BRIEF_FLAGS); i++)
        if (strcmp(BRIEF_FLAGS[i].name, info->name) == 0)
            snprintf(brief, sizeof brief, "%s,", BRIEF_FLAGS[i].brief);
    spell_flag(flag, info->name);
    snprintf(usage, sizeof usage, "%-3s %s %s", brief, flag, info->value ? info->value : "");
    printf("  %-32s%s\n", usage, info->help);
}

void call_print_flags(enum command_bit command) {
    puts("Flags:");
    for (size_t i = 0; i < COUNT_OF(FLAGS); i++)
        if (FLAGS[i].commands & command)
            print_flag(&FLAGS[i].info);
    puts("\nEngine flags, with their defaults:");
    for (int i = 0; qvl_option_at(i); i++)
        if (qvl_option_at(i)->help)
            print_flag(qvl_option_at(i));
}

// The long form of the flag in `word`, without any "=VALUE".
static void read_flag(char flag[MAX_FLAG_BYTES], const char *word) {
    snprintf(flag, MAX_FLAG_BYTES, "%.*s", (int)strcspn(word, "="), word);
    for (size_t i = 0; i < COUNT_OF(BRIEF_FLAGS); i++)
        if (strcmp(BRIEF_FLAGS[i].brief, flag) == 0)
            spell_flag(flag, BRIEF_FLAGS[i].name);
}

static const struct flag *find_own_flag(const char *flag, enum command_bit command) {
    for (size_t i = 0; i < COUNT_OF(FLAGS); i++)
        if ((FLAGS[i].commands & command) && strncmp(flag, "--", 2) == 0 &&
            strcmp(flag + 2, FLAGS[i].info.name) == 0)
            return &FLAGS[i];
    return NULL;
}

static bool apply_own_flag(struct call *call, const struct flag *flag, const char *value) {
    void *member = (char *)call + flag->offset;
    if (flag->action == ATTACH) {
        call->attachments[call->attachment_count++] = (struct attachment){flag->info.name, value};
    } else if (flag->action == SET_TRUE) {
        if (strcmp(value, "true") != 0)
            return console_fail("--%s takes no value", flag->info.name);
        *(bool *)member = true;
    } else {
        if (*(const char **)member)
            return console_fail("--%s is given twice", flag->info.name);
        *(const char **)member = value;
    }
    return true;
}

bool call_set_option(const struct call *call, const char *name, const char *value) {
    qvl_error err;
    return qvl_options_set(call->options, name, value, &err) || console_fail_with(&err);
}

// Takes the flag at words[*at], and its value.
static bool parse_flag(struct call *call, enum command_bit command, int count, char **words, int *at) {
    char flag[MAX_FLAG_BYTES];
    read_flag(flag, words[*at]);
    const struct flag *own = find_own_flag(flag, command);
    const qvl_option_info *info = own ? &own->info : qvl_option_find(flag);
    if (!info)
        return console_fail("this command has no flag %s", flag);

    const char *equals = strchr(words[*at], '='), *value = "true";
    if (equals)
        value = equals + 1;
    else if (info->value && *at + 1 < count)
        value = words[++*at];
    else if (info->value)
        return console_fail("%s needs a value: %s %s", flag, flag, info->value);
    return own ? apply_own_flag(call, own, value) : call_set_option(call, flag, value);
}

bool call_parse(struct call *call, enum command_bit command, int count, char **words) {
    *call = (struct call){
        .options = qvl_options_create(NULL),
        .operands = (const char **)calloc((size_t)count + 1, sizeof *call->operands),
        .attachments = calloc((size_t)count + 1, sizeof *call->attachments),
    };
    if (!call->options || !call->operands || !call->attachments)
        return console_fail_memory();
    console_attach(call->options);

    bool flags_ended = false;
    for (int at = 0; at < count; at++) {
        const char *word = words[at];
        if (flags_ended || word[0] != '-' || word[1] == '\0' || word[1] == ' ')
            call->operands[call->operand_count++] = word;
        else if (strcmp(word, "--") == 0)
            flags_ended = true;
        else if (!parse_flag(call, command, count, words, &at))
            return false;
    }
    return true;
}

void call_free(struct call *call) {
    qvl_options_destroy(call->options);
    free((void *)call->operands);
    free(call->attachments);
}
