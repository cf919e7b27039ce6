// A reply's speed, as the browser sees it: the upload and any wait in the queue count.
import { count, duration, number } from "./format.js";

export class Speed {
  #sentMs = performance.now();
  #firstMs;
  #lastMs;
  #tokens = 0;
  #laterTokens = 0; // those that arrived after #firstMs
  #usage;

  add(chunk, arrivalMs) {
    this.#usage = chunk.usage ?? this.#usage;
    const tokens = chunk.choices[0]?.token_ids?.length;
    if (!tokens) return;
    this.#firstMs ??= arrivalMs;
    this.#lastMs = arrivalMs;
    this.#tokens += tokens;
    if (arrivalMs > this.#firstMs) this.#laterTokens += tokens;
  }

  figures() {
    if (!this.#tokens) return [];
    const figures = [`${duration(this.#firstMs - this.#sentMs)} to first token`];
    if (this.#usage) {
      const cached = this.#usage.prompt_tokens_details.cached_tokens;
      figures.push(`${count(this.#usage.prompt_tokens, "prompt token")} (${number(cached)} cached)`);
    }
    figures.push(count(this.#usage?.completion_tokens ?? this.#tokens, "reply token"));
    const rate = (1000 * this.#laterTokens) / (this.#lastMs - this.#firstMs);
    if (this.#laterTokens) figures.push(`${number(rate, rate < 100 ? 1 : 0)} tokens/s`);
    return figures;
  }
}
