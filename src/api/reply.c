#include "api/reply.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <time.h>

static bool draw_id(struct reply *reply, struct error *err) {
    unsigned long long noise[2];
    if (getentropy(noise, sizeof noise) != 0)
        return fail_errno(err, "cannot draw a reply's id");
    snprintf(reply->id, sizeof reply->id, "%016llx%016llx", noise[0], noise[1]);
    reply->created = time(NULL);
    return true;
}

static bool build_inputs(struct reply *reply, const json_t *body, struct shape *shape, struct error *err) {
    const qvl_engine *instance = reply->instance;
    struct prompt_context context = instance_prompts(instance, reply->pick.pixels);
    if (reply->params.kind == REQUEST_COMPLETION)
        return inputs_of_completion(&reply->inputs, &context, body, err);
    return inputs_of_chat(&reply->inputs, &context, body, err) &&
           thinking_of_prompt(&shape->thinking, &reply->inputs.items[0].prompt, instance->tokenizer,
                              instance->has_thinking_switch, err);
}

// A constrained answer is content even if it spells a tag.
static struct parser_rules parser_rules_of(const struct params *params, const struct shape *shape) {
    bool may_reason =
        params->separate_reasoning && (!shape_is_fixed(shape) || shape->thinking != THINKING_UNEXPECTED);
    return (struct parser_rules){may_reason, shape->thinking == THINKING_OPEN, shape->tools.max_calls};
}

static bool start_choices(struct reply *reply, const struct shape *shape, struct error *err) {
    int count = reply->inputs.count * reply->params.job.choices;
    if (count > REPLY_MAX_CHOICES)
        return fail(err, ERROR_INVALID, "n for each prompt makes %d choices, and the limit is %d", count,
                    REPLY_MAX_CHOICES);
    reply->choices = calloc((size_t)count, sizeof *reply->choices);
    if (!reply->choices)
        return fail_memory(err);
    reply->choice_count = count;
    for (int i = 0; i < count; i++)
        choice_start(&reply->choices[i], &reply->params, reply->instance->tokenizer,
                     parser_rules_of(&reply->params, shape));
    if (!shape_is_fixed(shape) && !tools_are_strict(&shape->tools))
        return true;
    reply->constraint = constraint_create(reply->instance, &reply->params, shape, count, err);
    return reply->constraint != NULL;
}

static bool prepare_pooling(struct reply *reply, enum request_kind kind, const json_t *body,
                            struct error *err) {
    struct prompt_context context = instance_prompts(reply->instance, reply->pick.pixels);
    reply->params = (struct params){kind, .job = {.choices = 1, .logprobs = -1, .prompt_logprobs = -1}};
    return pooling_prepare(&reply->pooling, &reply->inputs, reply->instance, &context, kind, body, err);
}

static bool prepare_generation(struct reply *reply, enum request_kind kind, const json_t *body,
                               struct shape *shape, struct error *err) {
    return config_check_generates(&reply->instance->config, err) &&
           params_read(&reply->params, reply->instance, kind, body, err) &&
           format_read(&shape->format, body, err) && tools_read(&shape->tools, body, err) &&
           build_inputs(reply, body, shape, err);
}

bool reply_prepare(struct reply *reply, const qvl_engine *instance, enum request_kind kind,
                   const char *request, struct error *err) {
    reply->instance = instance;
    struct shape shape = {};
    json_t *body = instance_parse_request(instance, request, kind, err);
    bool ok = body && draw_id(reply, err) &&
              adapters_pick(instance, json_member(body, "model"), &reply->pick, err) &&
              (kind & REQUEST_POOLING ? prepare_pooling(reply, kind, body, err)
                                      : prepare_generation(reply, kind, body, &shape, err)) &&
              start_choices(reply, &shape, err);
    json_decref(body);
    return ok;
}

struct engine_request reply_job(const struct reply *reply, int input) {
    const struct params *params = &reply->params;
    struct engine_request job = params->job;
    job.prompt = &reply->inputs.items[input].prompt;
    job.adapter = reply->pick.adapter;
    if (params->kind & REQUEST_POOLING) {
        job.readout = reply->pooling.readout;
        job.readout.values += (int64_t)input * job.readout.count;
        return job;
    }
    if (!params->has_seed) // trainers repeat a prompt to get different replies
        job.sampling.seed += (uint64_t)input * 0xD1342543DE82EF95u;

    // A constraint does the work of these two itself, since its text may leave nothing but the end.
    int ignored = params->ignore_eos && !reply->constraint ? params->eos_count : 0;
    job.min_tokens = reply->constraint ? 0 : params->min_tokens;
    job.stop_tokens = params->stop_tokens + ignored;
    job.stop_token_count = params->stop_token_count - ignored;
    return job;
}

void reply_free(struct reply *reply) {
    for (int i = 0; i < reply->choice_count; i++)
        choice_free(&reply->choices[i]);
    free(reply->choices);
    constraint_destroy(reply->constraint);
    pooling_free(&reply->pooling);
    inputs_free(&reply->inputs);
    params_free(&reply->params);
}
