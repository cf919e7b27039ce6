// Streams one reply to stdout, with progress before it and its speed after.
#pragma once

#include "cli/message.h"

enum answer_end {
    ANSWER_COMPLETE,
    ANSWER_INTERRUPTED, // by Ctrl-C
    ANSWER_FAILED,      // the error has been printed
};

// Answers the user's turn. Unless that fails or yields nothing, the turn and the reply join the
// messages, and the turn loses its attachments.
enum answer_end answer_turn(qvl_engine *engine, struct conversation *conversation);

// Until the next Ctrl-C, that key interrupts a reply or a read, and does not end the program.
void answer_catch_interrupt(void);
