#include "prompt/table.h"

#include <stdlib.h>

void prompt_free(struct prompt *prompt) {
    for (int i = 0; i < prompt->media_count; i++)
        if (!prompt->media[i].is_borrowed)
            free(prompt->media[i].pixels.rgb);
    free(prompt->media);
    free(prompt->rows);
    *prompt = (struct prompt){};
}
