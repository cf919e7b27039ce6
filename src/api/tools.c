#include "api/tools.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/export.h"
#include "api/parser.h"
#include "api/rule.h"

// OpenAI wraps a function in {"type": "function", "function": ...}, and transformers also takes it bare.
static json_t *function_of(const json_t *tool) {
    json_t *function = json_member(tool, "function");
    return function ? function : (json_t *)tool;
}

static bool read_named(struct tools *tools, const json_t *choice, struct error *err) {
    tools->only = json_member(function_of(choice), "name");
    if (!json_is_string(tools->only))
        return fail(err, ERROR_INVALID,
                    "tool_choice must be \"none\", \"auto\", \"required\" or "
                    "{\"type\": \"function\", \"function\": {\"name\": ...}}");
    for (size_t i = 0; i < json_array_size(tools->list); i++)
        if (json_equal(json_member(function_of(json_array_get(tools->list, i)), "name"), tools->only))
            return true;
    return fail(err, ERROR_INVALID, "tool_choice names \"%s\", which is not in tools",
                json_string_value(tools->only));
}

bool tools_read(struct tools *tools, const json_t *body, struct error *err) {
    const json_t *choice = json_member(body, "tool_choice");
    *tools = (struct tools){.list = json_member(body, "tools")};
    tools->is_forced = choice && !rule_is_string(choice, "auto") && !rule_is_string(choice, "none");
    if (tools->is_forced && !rule_is_string(choice, "required") && !read_named(tools, choice, err))
        return false;
    if (json_array_size(tools->list) == 0)
        return !tools->is_forced || fail(err, ERROR_INVALID, "tool_choice \"required\" needs tools");
    if (!rule_is_string(choice, "none"))
        tools->max_calls =
            tools->only || json_is_false(json_member(body, "parallel_tool_calls")) ? 1 : INT_MAX;
    return true;
}

static bool is_strict(const json_t *tool) {
    return json_is_true(json_member(function_of(tool), "strict"));
}

bool tools_are_strict(const struct tools *tools) {
    for (size_t i = 0; i < json_array_size(tools->list) && tools->max_calls; i++)
        if (is_strict(json_array_get(tools->list, i)))
            return true;
    return false;
}

// Arguments are an object, whether or not the schema says so.
static bool parameters_rule(grammar_rule *rule, struct grammar *grammar, json_t *parameters, size_t index,
                            struct error *err) {
    char field[64];
    snprintf(field, sizeof field, "tools[%zu].function.parameters", index);
    const json_t *type = json_member(parameters, "type");
    if (!json_is_object(parameters) || (type && !rule_is_string(type, "object")))
        return fail(err, ERROR_INVALID, "%s must be the JSON Schema of an object", field);
    json_t *schema = with_member(json_copy(parameters), "type", json_string("object"));
    if (!schema)
        return fail_memory(err);
    *rule = grammar_json(grammar, schema, field);
    json_decref(schema);
    return true;
}

// The call from its name to the end of its arguments.
static bool function_rule(grammar_rule *rule, struct grammar *grammar, const struct tools *tools,
                          size_t index, struct error *err) {
    const json_t *tool = json_array_get(tools->list, index), *name = json_member(function_of(tool), "name");
    json_t *parameters = json_member(function_of(tool), "parameters");
    if (json_string_length(name) == 0)
        return fail(err, ERROR_INVALID, "tools[%zu].function.name must be a string that is not empty", index);
    grammar_rule arguments;
    if (!tools->is_forced && !is_strict(tool))
        arguments = grammar_json_object(grammar);
    else if (!parameters)
        arguments = grammar_text(grammar, "{}");
    else if (!parameters_rule(&arguments, grammar, parameters, index, err))
        return false;

    char *quoted = json_dumps(name, JSON_ENCODE_ANY);
    if (!quoted)
        return fail_memory(err);
    grammar_rule parts[] = {grammar_text(grammar, quoted), grammar_text(grammar, ", \"arguments\": "),
                            arguments};
    *rule = grammar_sequence(grammar, parts, COUNT_OF(parts));
    free(quoted);
    return true;
}

bool tools_call_rule(grammar_rule *rule, struct grammar *grammar, const struct tools *tools,
                     struct error *err) {
    grammar_rule *functions = calloc(json_array_size(tools->list), sizeof *functions);
    bool ok = functions || fail_memory(err);
    size_t count = 0;
    for (size_t i = 0; ok && i < json_array_size(tools->list); i++)
        if (!tools->only ||
            json_equal(json_member(function_of(json_array_get(tools->list, i)), "name"), tools->only))
            ok = function_rule(&functions[count++], grammar, tools, i, err);
    if (ok) {
        grammar_rule parts[] = {grammar_text(grammar, CALL_OPEN "\n{\"name\": "),
                                grammar_either(grammar, functions, count),
                                grammar_text(grammar, "}\n" CALL_CLOSE)};
        *rule = grammar_sequence(grammar, parts, COUNT_OF(parts));
    }
    free(functions);
    return ok;
}
