#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"

static const struct command {
    const char *name, *summary, *usage;
    enum command_bit bit;
    enum exit_status (*run)(const struct call *call);
} COMMANDS[] = {
    {"run", "answer a prompt, or chat",
     "qvl run [-m MODEL] [-i IMAGE]... [--video FILE]... [PROMPT]\n\n"
     "Streams the answer to PROMPT. Without one it chats, or reads the prompt from a pipe.",
     FOR_RUN, command_run},
    {"batch", "answer many requests, or one question about many files",
     "qvl batch [-m MODEL] REQUESTS.jsonl [-o FILE [--resume]]\n"
     "       qvl batch [-m MODEL] --prompt TEXT FILE... [-o FILE [--resume]]\n\n"
     "Writes a line of JSON for each OpenAI chat request, or for each image, video or page, in order.\n"
     "REQUESTS.jsonl may be - for standard input.",
     FOR_BATCH, command_batch},
    {"serve", "serve OpenAI's API, and a page to chat in",
     "qvl serve [MODEL] [--host H] [--port P] [--api-key K] [--admin]\n\n"
     "Answers /v1/chat/completions and /v1/completions, with a page to chat in at /. SIGTERM drains it.",
     FOR_SERVE, command_serve},
    {"inspect", "show the memory plan, and what the model would see",
     "qvl inspect [-m MODEL] [-i IMAGE]... [--video FILE]... [PROMPT]\n\n"
     "Shows the memory plan, and what the model would see. It fetches no weights.",
     FOR_INSPECT, command_inspect},
    {"merge", "write a checkpoint with an adapter in its weights",
     "qvl merge [-m MODEL] --adapter DIR --out DIR\n\n"
     "Writes a copy of the model, with the adapter's changes, that qvl and transformers load.",
     FOR_MERGE, command_merge},
};

static const char *const UNBUILT_COMMANDS[] = {"train"};

static void print_overview(FILE *out) {
    fputs("qvl answers questions about images and video with Qwen vision-language models.\n\n"
          "Usage: qvl COMMAND [FLAG]...\n\n",
          out);
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
        fprintf(out, "  %-9s%s\n", COMMANDS[i].name, COMMANDS[i].summary);
    fputs("\nFor example: qvl run -i photo.jpg \"What is in this picture?\"\n"
          "qvl COMMAND --help lists a command's flags, and qvl --version gives the version.\n",
          out);
}

static enum exit_status perform(const struct command *command, int count, char **words) {
    struct call call;
    enum exit_status status = EXIT_OK;
    if (!call_parse(&call, command->bit, count, words)) {
        status = EXIT_WRONG_CALL;
    } else if (call.help) {
        printf("Usage: %s\n\n", command->usage);
        call_print_flags(command->bit);
    } else {
        status = command->run(&call);
    }
    call_free(&call);
    if (status == EXIT_WRONG_CALL)
        console_say("see qvl %s --help", command->name);
    return status;
}

static enum exit_status dispatch(const char *name, int count, char **words) {
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
        if (strcmp(name, COMMANDS[i].name) == 0)
            return perform(&COMMANDS[i], count, words);
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_overview(stdout);
        return EXIT_OK;
    }
    if (strcmp(name, "--version") == 0) {
        printf("qvl %s\n", qvl_version());
        return EXIT_OK;
    }
    for (size_t i = 0; i < COUNT_OF(UNBUILT_COMMANDS); i++) {
        if (strcmp(name, UNBUILT_COMMANDS[i]) == 0) {
            console_fail("qvl %s is not supported by this version of qvl", name);
            return EXIT_WRONG_CALL;
        }
    }
    console_fail("%s is not a command; see qvl --help", name);
    return EXIT_WRONG_CALL;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_WRONG_CALL;
    }
    // A closed pipe or a file size limit is a write error like any other.
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    enum exit_status status = dispatch(argv[1], argc - 2, argv + 2);
    return status == EXIT_OK && !console_flush() ? EXIT_FAILED : (int)status;
}
