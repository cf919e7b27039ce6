// Writes the conversation as a chat request.

// `turns` end with the one to answer. Returns the request, and its attachments by the names that the reply's
// `media` has for them.
export async function buildRequest(turns, model, settings) {
  const messages = settings.system ? [{ role: "system", content: settings.system }] : [];
  const attachments = new Map();
  // A request's max_pixels would replace a video's own, smaller budget, so then each picture carries the limit.
  const hasVideo = turns.some((turn) => turn.draft.attachments.some((attachment) => attachment.isVideo));
  const limit = settings.maxPixels && { max_pixels: settings.maxPixels };

  for (const turn of turns) {
    const content = [];
    for (const attachment of turn.draft.attachments) {
      attachments.set(`messages[${messages.length}].content[${content.length}]`, attachment);
      content.push({ ...(await attachment.part()), ...(hasVideo && !attachment.isVideo && limit) });
    }
    if (turn.draft.text) content.push({ type: "text", text: turn.draft.text });
    messages.push({ role: "user", content });
    if (turn !== turns.at(-1)) messages.push({ role: "assistant", content: turn.answer });
  }

  const request = {
    model: model.id,
    messages,
    temperature: settings.temperature,
    max_completion_tokens: settings.maxTokens,
    mm_processor_kwargs: attachments.size && !hasVideo ? limit : undefined,
    skip_special_tokens: false, // Qwen2-VL writes its boxes with them
    return_token_ids: true, // a chunk may hold several tokens, and the speed figures count them
    stream: true,
    stream_options: { include_usage: true },
  };
  return { request, attachments };
}

// The server knows a file only by its place in the request and the start of its URL.
export function withFileNames(message, attachments) {
  const source = /(messages\[\d+\]\.content\[\d+\])(: data:\S*\.\.\.)?/g;
  return message.replace(source, (whole, field) => attachments.get(field)?.name ?? whole);
}
