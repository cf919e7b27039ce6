#pragma once

#include <curl/curl.h>

// curl_easy_init, after libcurl's start-up, which two threads must not run at once.
CURL *http_client_create(void);
