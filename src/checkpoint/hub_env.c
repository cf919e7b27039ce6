#include "checkpoint/hub_env.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"

enum {
    REPLY_TIMEOUT_S = 10,
    STALL_TIMEOUT_S = 30,
    MAX_TIMEOUT_S = 600,
};

// An empty variable counts as unset.
static const char *variable(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value && value[0] ? value : fallback;
}

static bool is_true(const char *value) {
    return !strcmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") ||
           !strcasecmp(value, "on");
}

static int timeout_s(const char *name, int fallback) {
    long seconds = strtol(variable(name, "0"), NULL, 10);
    return seconds > 0 ? (int)MIN(seconds, MAX_TIMEOUT_S) : fallback;
}

// Writes `base` and `tail`, with a leading ~ expanded: service files and Dockerfiles leave it as it is.
static bool expand(char path[PATH_MAX], const char *base, const char *tail, struct error *err) {
    if (base[0] != '~' || (base[1] && base[1] != '/'))
        return path_format(path, err, "%s%s", base, tail);
    struct passwd entry, *user = NULL;
    char strings[4096];
    const char *home = variable("HOME", NULL);
    if (!home && getpwuid_r(getuid(), &entry, strings, sizeof strings, &user) == 0 && user)
        home = user->pw_dir;
    if (!home)
        return fail(err, ERROR_NOT_FOUND, "there is no home folder to keep models in: set HF_HOME");
    return path_format(path, err, "%s%s%s", home, base + 1, tail);
}

bool hub_env_read(struct hub_env *env, struct error *err) {
    env->token = variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN", NULL));
    env->certificates =
        variable("SSL_CERT_FILE", variable("REQUESTS_CA_BUNDLE", variable("CURL_CA_BUNDLE", NULL)));
    env->offline = is_true(variable("HF_HUB_OFFLINE", variable("TRANSFORMERS_OFFLINE", "")));
    env->reply_timeout_s = timeout_s("HF_HUB_ETAG_TIMEOUT", REPLY_TIMEOUT_S);
    env->stall_timeout_s = timeout_s("HF_HUB_DOWNLOAD_TIMEOUT", STALL_TIMEOUT_S);

    const char *endpoint = variable("HF_ENDPOINT", "https://huggingface.co");
    int length = (int)strlen(endpoint);
    while (length > 0 && endpoint[length - 1] == '/')
        length--;

    char home[PATH_MAX];
    const char *hf_home = variable("HF_HOME", NULL), *token_path = variable("HF_TOKEN_PATH", NULL);
    const char *cache = variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", NULL));
    return path_format(env->endpoint, err, "%.*s", length, endpoint) &&
           (hf_home ? expand(home, hf_home, "", err)
                    : expand(home, variable("XDG_CACHE_HOME", "~/.cache"), "/huggingface", err)) &&
           (cache ? expand(env->cache, cache, "", err) : expand(env->cache, home, "/hub", err)) &&
           (token_path ? expand(env->token_path, token_path, "", err)
                       : expand(env->token_path, home, "/token", err));
}
