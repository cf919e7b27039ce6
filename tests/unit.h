// cmocka, after the headers that it needs first.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

// The name belongs to base/error.h, so include this file first.
#undef fail
#undef fail_msg

#define TEST(name) static void name(__attribute__((unused)) void **state)
