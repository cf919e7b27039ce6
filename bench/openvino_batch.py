"""OpenVINO GenAI behind the line protocol of `qvl batch -`: openvino_batch FOLDER PROPERTIES_JSON."""

import io
import json
import sys
from functools import partial
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from PIL import Image

from bench.worker import Json, make_reply, media_bytes, parts_of, serve


def read_picture(part: Json) -> Any:
    return openvino.Tensor(np.array(Image.open(io.BytesIO(media_bytes(part))))[None])


def configure(request: Json) -> Any:
    config = genai.GenerationConfig(max_new_tokens=request["max_tokens"], ignore_eos=True)
    if request["temperature"] > 0:
        config.do_sample, config.num_return_sequences = True, request["n"]
        config.temperature, config.top_p = request["temperature"], request["top_p"]
    return config


def answer(pipeline: Any, requests: list[Json]) -> list[Json]:
    def parts(kind: str) -> list[list[Json]]:
        return [[part for part in parts_of(request) if part["type"] == kind] for request in requests]

    results = pipeline.generate(
        [text["text"] for [text] in parts("text")],
        [[*map(read_picture, each)] for each in parts("image_url")],
        [*map(configure, requests)],
    )
    # It counts the first tokens of all a request's choices as one.
    return [
        make_reply(
            result.texts,
            result.perf_metrics.get_num_input_tokens(),
            result.perf_metrics.get_num_generated_tokens() + len(result.texts) - 1,
        )
        for result in results
    ]


def main() -> None:
    scheduler = genai.SchedulerConfig()
    # As its VLMPipeline sets them, which takes only one request at a time.
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = True, sys.maxsize
    pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", json.loads(sys.argv[2]))
    serve(partial(answer, pipeline))


if __name__ == "__main__":
    main()
