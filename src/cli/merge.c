// qvl merge
#include <signal.h>

#include "cli/commands.h"

static volatile sig_atomic_t caught;

static void note_signal(int number) {
    caught = number;
    console_cancel_progress();
}

// Ending at once would leave the unfinished folder behind. Signals that nohup ignores stay ignored.
static void defer_signals(void) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART}, before;
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (sigaction(numbers[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(numbers[i], &action, NULL);
}

enum exit_status command_merge(const struct call *call) {
    if (!call->adapter || !call->out || call->operand_count > 0) {
        console_fail("qvl merge takes --adapter DIR and --out DIR, and no other words but flags");
        return EXIT_WRONG_CALL;
    }
    defer_signals();
    qvl_error err;
    bool ok = qvl_merge(call->options, call->adapter, call->out, &err);
    console_end_progress();
    if (ok) {
        console_say("wrote %s", call->out);
        return EXIT_OK;
    }
    console_fail_with(&err);
    if (caught) { // so that a shell's loop stops too
        signal(caught, SIG_DFL);
        raise(caught);
    }
    return EXIT_FAILED;
}
