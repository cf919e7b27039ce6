#include "base/http.h"

#include <pthread.h>

static void start_curl(void) {
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

CURL *http_client_create(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    return curl_easy_init();
}
