// A conversation at the terminal.
#pragma once

#include "cli/message.h"

// Returns when the user leaves; false if stdout could not be written.
bool chat_loop(qvl_engine *engine, struct conversation *conversation);
